//! The calls of the page for sagas.

use anyhow::{Context, anyhow};
use axum::Json;
use axum::extract::State;
use ferrybus::saga::{Query, Sagas};
use ferrybus::sqlx::Any;
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::{Answer, Shared, may_change};
use super::state::Console;
use crate::details::time;
use crate::saga::{Verdict, fields, fields_with_history};

#[derive(Deserialize)]
pub struct Address {
    saga: String,
    id: String,
}

#[derive(Deserialize)]
pub struct Search {
    /// `stuck`, `all` or a status.
    view: String,
    after: Option<Address>,
}

#[derive(Deserialize)]
pub struct Resumption {
    #[serde(flatten)]
    address: Address,
    /// As the page shows it.
    updated: String,
    verdict: Verdict,
    visitor: Option<String>,
}

#[derive(Deserialize)]
pub struct Cancellation {
    #[serde(flatten)]
    address: Address,
    visitor: Option<String>,
}

fn sagas(console: &Console) -> anyhow::Result<&Sagas<Any>> {
    console.sagas.as_ref().context("Start the console with a --database that has sagas.")
}

pub async fn list(State(console): Shared, Json(Search { view, after }): Json<Search>) -> Answer {
    let sagas = sagas(&console)?;
    let mut query = match &*view {
        "all" => Query::default(),
        "stuck" => Query::default().stuck(),
        status => Query::default().status(status.parse()?),
    };
    if let Some(Address { saga, id }) = after {
        query = query.after(&sagas.get(&saga, &id).await?);
    }
    let page = sagas.list(&query).await?;
    let has_more = match page.last() {
        Some(last) => !sagas.list(&query.after(last)).await?.is_empty(),
        None => false,
    };
    Ok(Json(json!({"rows": Value::from_iter(page.iter().map(fields)), "has_more": has_more})))
}

pub async fn show(State(console): Shared, Json(Address { saga, id }): Json<Address>) -> Answer {
    let sagas = sagas(&console)?;
    let instance = sagas.get(&saga, &id).await?;
    let mut shown = fields_with_history(&instance, &sagas.history(&instance).await?);
    shown["data"] =
        jsonxf::pretty_print(&sagas.data(&instance).await?).map_err(|cause| anyhow!(cause))?.into();
    Ok(Json(shown))
}

pub async fn resume(State(console): Shared, Json(asked): Json<Resumption>) -> Answer {
    may_change(&console)?;
    let sagas = sagas(&console)?;
    let instance = sagas.get(&asked.address.saga, &asked.address.id).await?;
    if time(instance.updated_at) != asked.updated {
        return Err(anyhow!("The saga has moved since it was shown. Nothing was changed.").into());
    }
    let operator = console.operator(asked.visitor.as_deref());
    sagas.resume(&instance, asked.verdict.into(), &operator).await?;
    Ok(Json(Value::Null))
}

pub async fn cancel(State(console): Shared, Json(asked): Json<Cancellation>) -> Answer {
    may_change(&console)?;
    let (Address { saga, id }, operator) =
        (asked.address, console.operator(asked.visitor.as_deref()));
    crate::saga::cancel(sagas(&console)?, &saga, &id, &operator).await?;
    Ok(Json(Value::Null))
}
