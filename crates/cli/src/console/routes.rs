//! The page, and the calls that it makes. Those under `/internal` are no interface for others.

use std::sync::Arc;

use anyhow::ensure;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::response::Html;
use axum::routing::{get, post};
use axum::{Json, Router};
use ferrybus::FailureKind;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::answer::{Answer, Shared, may_change};
use super::guard::{self, Guard};
use super::job::Order;
use super::search::Search;
use super::state::Console;
use super::{groups, sagas};
use crate::details::Details;
use crate::payload;

/// The page shows and edits no larger payload.
const MOST_PAYLOAD_BYTES: usize = 1 << 20;
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 16] = [
    ("/page/actions.js", SCRIPT, include_str!("page/actions.js")),
    ("/page/api.js", SCRIPT, include_str!("page/api.js")),
    ("/page/chart.js", SCRIPT, include_str!("page/chart.js")),
    ("/page/detail.js", SCRIPT, include_str!("page/detail.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/filters.js", SCRIPT, include_str!("page/filters.js")),
    ("/page/groups.js", SCRIPT, include_str!("page/groups.js")),
    ("/page/job.js", SCRIPT, include_str!("page/job.js")),
    ("/page/list.js", SCRIPT, include_str!("page/list.js")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/notices.js", SCRIPT, include_str!("page/notices.js")),
    ("/page/overview.js", SCRIPT, include_str!("page/overview.js")),
    ("/page/sagas.js", SCRIPT, include_str!("page/sagas.js")),
    ("/page/theme.js", SCRIPT, include_str!("page/theme.js")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

pub fn all(console: Arc<Console>, guard: Guard) -> Router {
    let html = |text: &str| {
        let text = text.replace("<!-- notices -->", include_str!("page/notices.html"));
        get(Html(text.replace("<!-- sign-in -->", include_str!("page/sign-in.html"))))
    };
    let page = Router::new()
        .route("/", html(include_str!("page/index.html")))
        .route("/groups", html(include_str!("page/groups.html")))
        .route("/sagas", html(include_str!("page/sagas.html")));
    let add = |page: Router<_>, (path, media, text): (_, &'static str, &'static str)| {
        page.route(path, get(([(CONTENT_TYPE, media)], text)))
    };
    FILES
        .into_iter()
        .fold(page, add)
        .route("/internal/status", post(status))
        .route("/internal/refresh", post(refresh))
        .route("/internal/search", post(search))
        .route("/internal/letter", post(letter))
        .route("/internal/edit", post(edit))
        .route("/internal/start", post(start))
        .route("/internal/stop", post(stop))
        .route("/internal/groups", post(groups::list))
        .route("/internal/pause", post(groups::pause))
        .route("/internal/sagas", post(sagas::list))
        .route("/internal/saga", post(sagas::show))
        .route("/internal/resume", post(sagas::resume))
        .route("/internal/cancel-saga", post(sagas::cancel))
        .layer(DefaultBodyLimit::max(8 * MOST_PAYLOAD_BYTES))
        .layer(from_fn_with_state(Arc::new(guard), guard::admit))
        .with_state(console)
}

async fn status(State(console): Shared) -> Json<Value> {
    let broker = console
        .session
        .archive
        .as_ref()
        .map_or(console.session.bus.capabilities().system, |_| "archive");
    Json(json!({
        "broker": broker, "read_only": console.read_only, "kinds": FailureKind::ALL,
        "job": *console.job.borrow(), "has_sagas": console.sagas.is_some(),
        "has_groups": console.session.archive.is_none(),
    }))
}

async fn refresh(State(console): Shared) -> Answer {
    // A job reads its queues again when it ends.
    if !console.is_job_running() {
        console.read_all().await?;
    }
    Ok(Json(Value::Null))
}

async fn search(State(console): Shared, Json(search): Json<Search>) -> Answer {
    let snapshot = console.taken_snapshot().await?;
    Ok(Json(block_in_place(|| search.answer(&snapshot, &console.session.registry))?))
}

#[derive(Deserialize)]
struct Address {
    queue: String,
    id: String,
}

async fn letter(State(console): Shared, Json(Address { queue, id }): Json<Address>) -> Answer {
    let snapshot = console.taken_snapshot().await?;
    let letter = block_in_place(|| snapshot.letter(&queue, &id))?;
    let readable = console.session.registry.readable(letter.message()).await?;
    let mut details = Details::of(&letter, readable.as_ref());
    let body = readable.as_ref().unwrap_or(letter.message()).body();
    let is_cut = body.len() > MOST_PAYLOAD_BYTES;
    if is_cut {
        details.payload.truncate(details.payload.floor_char_boundary(MOST_PAYLOAD_BYTES));
    }
    let editable = payload::editable(body).filter(|_| !is_cut);
    Ok(Json(json!({"details": details, "is_cut": is_cut, "editable": editable})))
}

#[derive(Deserialize)]
struct Edit {
    #[serde(flatten)]
    address: Address,
    text: String,
    /// Without it, only the diff is given.
    send: bool,
    visitor: Option<String>,
}

async fn edit(
    State(console): Shared,
    Json(Edit { address, text, send, visitor }): Json<Edit>,
) -> Answer {
    may_change(&console)?;
    let snapshot = console.taken_snapshot().await?;
    let letter = block_in_place(|| snapshot.letter(&address.queue, &address.id))?;
    let queue = console.acting_as(&snapshot.queue(&address.queue)?.queue, visitor.as_deref());
    let (original, registry) = (letter.message(), &console.session.registry);
    let shown = registry.readable(original).await?;
    let payload = payload::from_editor(shown.as_ref().unwrap_or(original).body(), &text);
    let edited = registry.with_payload(original, payload).await?;
    queue.preview_edit(&letter, edited.clone())?;
    if !send {
        let [original, edited] = registry.to_compare(original, &edited).await?;
        return Ok(Json(
            json!({"diff": block_in_place(|| payload::diff(original.body(), edited.body()))}),
        ));
    }
    let sending = async move {
        ensure!(!console.is_job_running(), "a bulk action is running; try again when it is done");
        let _turn = console.turn.lock().await;
        let sent = queue.replay_edited(&letter, edited).await;
        console.read_again(vec![queue]).await;
        Ok(sent?)
    };
    Ok(Json(json!({"message_id": tokio::spawn(sending).await??.id()})))
}

async fn start(State(console): Shared, Json(order): Json<Order>) -> Answer {
    may_change(&console)?;
    console.start_job(order).await?;
    Ok(Json(Value::Null))
}

async fn stop(State(console): Shared) -> Json<Value> {
    console.stop_job();
    Json(Value::Null)
}
