//! A definition as a Mermaid flowchart.

use std::ops::Range;

use crate::saga::plan::{Action, Kind, OnTimeout, Plan, PlannedStep, Remedy, Waiting};

/// Anything that Mermaid could take for markup becomes an entity.
fn label(text: &str) -> String {
    let spell = |c: char| match c.is_alphanumeric() || " .,_-".contains(c) {
        true => c.to_string(),
        false => format!("#{};", u32::from(c)),
    };
    text.chars().map(spell).collect()
}

pub(crate) fn mermaid(plan: &Plan) -> String {
    let lines = vec!["flowchart TD".to_owned(), "started([started]) --> do0".to_owned()];
    let (mut chart, mut back) =
        (Chart { steps: &plan.steps, lines }, "aborted([aborted])".to_owned());
    if let Some(last) = plan.if_aborted.first() {
        chart.lines.push(format!(r#"last["{}"] -.-> {back}"#, label(last.name)));
        back = "last".to_owned();
    }
    chart.path(0..plan.steps.len(), "completed([completed])", back);
    chart.lines.join("\n    ") + "\n"
}

/// In its methods, `back` is where an abort goes from the step at hand. They return where one goes
/// from the step after.
struct Chart<'a> {
    steps: &'a [PlannedStep],
    lines: Vec<String>,
}

fn first_of(places: &Range<usize>, end: &str) -> String {
    if places.is_empty() { end.to_owned() } else { format!("do{}", places.start) }
}

impl Chart<'_> {
    fn edge(&mut self, place: usize, why: &str, to: &str) {
        self.lines.push(format!("do{place} -.->|{why}| {to}"));
    }

    /// `None` if every way through it aborts.
    fn path(&mut self, mut places: Range<usize>, end: &str, mut back: String) -> Option<String> {
        while let Some(place) = places.next() {
            let step = &self.steps[place];
            match &step.action {
                Action::Send(_) => back = self.command(place, &first_of(&places, end), back),
                Action::Wait(waiting) => self.wait(place, waiting, &first_of(&places, end), &back),
                Action::Branch { yes, no, .. } => {
                    let middle = places.start + yes;
                    let arms = [places.start..middle, middle..middle + no];
                    places.start = middle + no;
                    back = self.branch(place, arms, &first_of(&places, end), &back)?;
                }
                Action::Abort => {
                    self.lines.push(format!("do{place}([abort]) -.-> {back}"));
                    return None;
                }
            }
        }
        Some(back)
    }

    fn branch(
        &mut self,
        place: usize,
        [yes, no]: [Range<usize>; 2],
        next: &str,
        back: &str,
    ) -> Option<String> {
        let name = label(self.steps[place].name);
        self.lines.push(format!(r#"do{place}{{"{name}"}} -->|yes| {}"#, first_of(&yes, next)));
        self.lines.push(format!("do{place} -->|no| {}", first_of(&no, next)));
        let is_used = self.steps.get(no.end).is_some_and(|after| after.kind != Kind::RetryOnly);
        match [yes, no].map(|arm| self.path(arm, next, back.to_owned())) {
            [Some(yes), Some(no)] if yes != no && is_used => {
                self.lines.push(format!(r#"undo{place}{{"{name}"}} -.->|it was yes| {yes}"#));
                self.lines.push(format!("undo{place} -.->|it was no| {no}"));
                Some(format!("undo{place}"))
            }
            [yes, no] => yes.or(no),
        }
    }

    fn wait(&mut self, place: usize, waiting: &Waiting, next: &str, back: &str) {
        let (step, event) = (&self.steps[place], waiting.event.as_ref());
        let why = event.map_or("the time has come".to_owned(), |event| label(event.name));
        self.lines
            .push(format!(r#"do{place}[/"wait: {}"/] -->|"{why}"| {next}"#, label(step.name)));
        match waiting.ending {
            _ if event.is_none() => {}
            OnTimeout::Abort => self.edge(place, "timed out", back),
            OnTimeout::Continue => self.edge(place, "timed out", next),
            OnTimeout::Park => self.edge(place, "timed out", "parked([parked])"),
        }
        if step.kind == Kind::Reversible {
            self.edge(place, "cancelled", back);
        }
    }

    fn command(&mut self, place: usize, next: &str, back: String) -> String {
        let step = &self.steps[place];
        let (name, node, remedy) = (label(step.name), format!("do{place}"), format!("undo{place}"));
        let (open, close) = if step.kind == Kind::Pivot { ("{{", "}}") } else { ("[", "]") };
        self.lines.push(format!(r#"{node}{open}"{name}"{close} -->|done| {next}"#));
        if let Some(sending) = step.remedy() {
            let verb =
                if matches!(step.remedies[0], Remedy::Correct(_)) { "correct" } else { "undo" };
            let after = if step.kind == Kind::RetryOnly { next } else { &back };
            self.lines.push(format!(r#"{remedy}["{verb}: {}"] -.-> {after}"#, label(sending.name)));
        }
        match (step.kind, step.remedy()) {
            (Kind::Reversible, None) => self.edge(place, "refused or timed out", &back),
            (Kind::Reversible, Some(_)) => {
                self.edge(place, "refused", &back);
                self.edge(
                    place,
                    "timed out",
                    if step.aborts_on_timeout() { &remedy } else { &node },
                );
                return remedy;
            }
            (Kind::Pivot, _) => {
                self.edge(place, "refused", &back);
                self.edge(place, "timed out", &node);
            }
            (Kind::RetryOnly, corrective) => {
                self.edge(place, "refused or timed out", &node);
                if corrective.is_some() {
                    self.edge(place, "refused for good", &remedy);
                }
            }
        }
        back
    }
}
