//! A definition as a Mermaid flowchart.

use crate::saga::step::{Kind, PlannedStep, Remedy, Sending};

/// Anything that Mermaid could take for markup becomes an entity.
fn label(text: &str) -> String {
    let spell = |c: char| match c.is_alphanumeric() || " .,_-".contains(c) {
        true => c.to_string(),
        false => format!("#{};", u32::from(c)),
    };
    text.chars().map(spell).collect()
}

pub(crate) fn mermaid(steps: &[PlannedStep], if_aborted: &[Sending]) -> String {
    let mut lines = vec!["flowchart TD".to_owned(), "started([started]) --> do0".to_owned()];
    // Where an abort goes from the step at hand.
    let mut back = "aborted([aborted])".to_owned();
    if let Some(last) = if_aborted.first() {
        lines.push(format!(r#"last["{}"] -.-> {back}"#, label(last.name)));
        back = "last".to_owned();
    }
    for (place, step) in steps.iter().enumerate() {
        let (name, node, remedy) = (label(step.name), format!("do{place}"), format!("undo{place}"));
        let next = match place + 1 < steps.len() {
            true => format!("do{}", place + 1),
            false => "completed([completed])".to_owned(),
        };
        let (open, close) = if step.kind == Kind::Pivot { ("{{", "}}") } else { ("[", "]") };
        lines.push(format!(r#"{node}{open}"{name}"{close} -->|done| {next}"#));
        if let Some(sending) = step.remedy() {
            let verb =
                if matches!(step.remedies[0], Remedy::Correct(_)) { "correct" } else { "undo" };
            let after = if step.kind == Kind::RetryOnly { &next } else { &back };
            lines.push(format!(r#"{remedy}["{verb}: {}"] -.-> {after}"#, label(sending.name)));
        }
        let mut edge = |why: &str, to: &str| lines.push(format!("{node} -.->|{why}| {to}"));
        match (step.kind, step.remedy()) {
            (Kind::Reversible, None) => edge("refused or timed out", &back),
            (Kind::Reversible, Some(_)) => {
                edge("refused", &back);
                edge("timed out", if step.aborts_on_timeout() { &remedy } else { &node });
                back = remedy;
            }
            (Kind::Pivot, _) => {
                edge("refused", &back);
                edge("timed out", &node);
            }
            (Kind::RetryOnly, corrective) => {
                edge("refused or timed out", &node);
                if corrective.is_some() {
                    edge("refused for good", &remedy);
                }
            }
        }
    }
    lines.join("\n    ") + "\n"
}
