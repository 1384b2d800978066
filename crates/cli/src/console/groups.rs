//! The calls of the page for groups.

use anyhow::{Result, ensure};
use axum::Json;
use axum::extract::State;
use ferrybus::Bus;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::{Answer, Shared, may_change};
use super::state::Console;
use crate::session::GROUPS_AT_ONCE;
use crate::status::{all_labels, fields, split_label};

fn broker(console: &Console) -> Result<&Bus> {
    ensure!(
        console.session.archive.is_none(),
        "This console shows an archive, which has no groups."
    );
    Ok(&console.session.bus)
}

async fn labels(console: &Console) -> Result<Vec<String>> {
    let bus = broker(console)?;
    match console.scope.named_groups() {
        Some(named) => Ok(named.to_vec()),
        None => all_labels(bus).await,
    }
}

/// It lists no dead letters to count them, since that would hide them from a job.
async fn row(bus: Bus, label: String) -> Value {
    let reading = async {
        let (topic, group) = split_label(&label)?;
        anyhow::Ok(fields(&label, &bus.group_status(topic, group).await?))
    };
    let failed =
        |error: anyhow::Error| json!({"queue": label, "error": ferrybus::Error::describe(&*error)});
    reading.await.unwrap_or_else(failed)
}

pub async fn list(State(console): Shared) -> Answer {
    let labels = labels(&console).await?.into_iter();
    let rows = Vec::from_iter(labels.map(|label| row(console.session.bus.clone(), label)));
    Ok(Json(Value::Array(stream::iter(rows).buffered(GROUPS_AT_ONCE).collect().await)))
}

#[derive(Deserialize)]
pub struct Pause {
    queue: String,
    is_paused: bool,
    visitor: Option<String>,
}

pub async fn pause(State(console): Shared, Json(asked): Json<Pause>) -> Answer {
    may_change(&console)?;
    let Pause { queue, is_paused, visitor } = asked;
    if !labels(&console).await?.contains(&queue) {
        return Err(anyhow::anyhow!("there is no group {queue:?}").into());
    }
    let (topic, group) = split_label(&queue)?;
    crate::pause::set_paused(broker(&console)?, Some(topic), group, is_paused).await?;
    let operator = console.operator(visitor.as_deref());
    let done = if is_paused { "paused" } else { "resumed" };
    crate::stderr::say!(
        "{} {done} group `{group}`",
        crate::terminal::printable(operator.as_bytes())
    );
    Ok(Json(Value::Null))
}
