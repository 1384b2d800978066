//! Which shapes a saga may have, and how one is stored.

use std::collections::HashSet;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result, RetryPolicy};
use serde_json::{Value, json};

use crate::saga::plan::{Action, Kind, OnTimeout, Plan, PlannedStep, Remedy};
use crate::saga::wire;

fn refusal<T>(text: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::Config, text.into()))
}

/// Also gives each wait and each branch its kind, which follows from its place.
pub(super) fn check(plan: &mut Plan) -> Result<()> {
    wire::replies_of(plan.name).validate()?;
    if plan.steps.is_empty() {
        return refusal("it has no step");
    } else if plan.if_aborted.len() > 1 {
        return refusal("it has `if_aborted` twice");
    } else if plan.timeout.is_zero() {
        return refusal("its timeout is zero");
    }
    plan.retry.validate()?;
    plan.if_aborted.iter().try_for_each(|sending| sending.topic.validate())?;
    plan.awaited().try_for_each(|awaited| awaited.topic.validate())?;
    check_path(&mut plan.steps, false, &mut HashSet::new()).map(drop)
}

/// Returns whether some way through these steps ends past a pivot.
fn check_path(
    mut steps: &mut [PlannedStep],
    mut is_past_pivot: bool,
    names: &mut HashSet<&'static str>,
) -> Result<bool> {
    while let Some(step) = steps.split_off_first_mut() {
        step.retry.iter().try_for_each(RetryPolicy::validate)?;
        step.command().into_iter().chain(step.remedy()).try_for_each(|it| it.topic.validate())?;
        if is_past_pivot && step.command().is_none() {
            step.kind = Kind::RetryOnly;
        }
        let problem = match step.action {
            Action::Abort if is_past_pivot => Some("has an arm that aborts after the pivot"),
            Action::Abort if !steps.is_empty() => {
                Some("has a step after `abort`, which never runs")
            }
            Action::Abort => None,
            _ if step.name.is_empty() || step.name.contains(char::is_control) => {
                Some("needs a name of one line")
            }
            _ if !names.insert(step.name) => Some("has the name of an earlier one"),
            _ => problem_of(step, is_past_pivot),
        };
        if let Some(problem) = problem {
            return refusal(format!("step `{}` {problem}", step.name.escape_debug()));
        }
        is_past_pivot |= step.kind == Kind::Pivot;
        if let Action::Branch { yes, no, .. } = step.action {
            let before = is_past_pivot;
            for length in [yes, no] {
                let arm = steps.split_off_mut(..length).unwrap_or_default();
                is_past_pivot |= check_path(arm, before, names)?;
            }
        }
    }
    Ok(is_past_pivot)
}

fn problem_of(step: &PlannedStep, is_past_pivot: bool) -> Option<&'static str> {
    match &step.action {
        Action::Send(_) => problem_of_command(step, is_past_pivot),
        Action::Wait(waiting) => match waiting.deadlines.len() {
            0 => Some("could wait for ever; give it a `timeout` or a `deadline`"),
            2.. => Some("takes only one `timeout` or `deadline`"),
            _ if is_past_pivot && waiting.ending == OnTimeout::Abort => {
                Some("could abort the saga after its pivot; give it `or_continue` or `or_park`")
            }
            _ => None,
        },
        Action::Branch { yes: 0, no: 0, .. } => Some("has no step in either arm"),
        Action::Branch { .. } | Action::Abort => None,
    }
}

fn problem_of_command(step: &PlannedStep, is_past_pivot: bool) -> Option<&'static str> {
    Some(match (step.kind, &step.remedies[..]) {
        _ if step.timeout == Some(Duration::ZERO) => "has a timeout of zero",
        (_, [_, _, ..]) => "takes only one of `compensate`, `correct` and `nothing_to_undo`",
        (Kind::Reversible, _) if is_past_pivot => {
            "could abort the saga after its pivot; add it with `then`"
        }
        (Kind::Reversible, []) => {
            "needs `compensate`, `correct` or `nothing_to_undo`, or must be the pivot"
        }
        (Kind::Reversible, [Remedy::Compensate(_)]) if step.has_remedy_elsewhere() => {
            "has its compensation on another topic, whose service cannot know if the step was done; use `correct`"
        }
        (Kind::Pivot, _) if is_past_pivot => "is a second pivot",
        (Kind::Pivot, [_]) => "is the pivot, which is never undone",
        (Kind::RetryOnly, _) if !is_past_pivot => "is retry-only, and has no pivot before it",
        (Kind::RetryOnly, [Remedy::Compensate(_)]) => {
            "comes after the pivot, so it is never compensated"
        }
        _ => return None,
    })
}

/// What running instances depend on.
pub(super) fn stored(plan: &Plan) -> String {
    let step = |step: &PlannedStep| {
        let action = match &step.action {
            Action::Send(sending) => json!(sending.name),
            Action::Wait(waiting) => {
                json!({"wait": waiting.event.as_ref().map(|it| it.stored_type())})
            }
            Action::Branch { yes, no, .. } => json!({"branch": [yes, no]}),
            Action::Abort => json!({"abort": null}),
        };
        json!([step.name, step.kind, action, step.remedy().map(|remedy| remedy.name)])
    };
    let steps = Vec::from_iter(plan.steps.iter().map(step));
    json!([steps, plan.if_aborted.first().map(|sending| sending.name)]).to_string()
}

/// Whether a stored shape has a step before the pivot at this place.
pub(super) fn is_reversible(shape: &Value, place: usize) -> bool {
    shape[0][place][1] == json!(Kind::Reversible)
}
