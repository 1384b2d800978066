//! `POST /orders`, which a client can safely repeat with the same `Idempotency-Key`, the queries,
//! and `DELETE /orders/ID`.

use std::net::SocketAddr;

use anyhow::Result;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use ferrybus::idempotency::{Claim, IdempotencyLayer};
use ferrybus::{ErrorKind, sqlx};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::events::OrderSubmitted;
use crate::ledger::Ledger;
use crate::read_models;
use crate::shop::Shop;

async fn place(
    State(ledger): State<Ledger>,
    Extension(claim): Extension<Claim>,
    Json(order): Json<OrderSubmitted>,
) -> Response {
    let placing = async {
        let mut tx = ledger.pool.begin().await?;
        let answer = match ledger.submit(&mut tx, &order).await? {
            true => (StatusCode::ACCEPTED, Json(json!({"order_id": order.order_id}))),
            false => {
                (StatusCode::UNPROCESSABLE_ENTITY, Json(json!({"error": "this order_id is taken"})))
            }
        };
        // The order, its event and this response commit together.
        anyhow::Ok(claim.commit(tx, answer.into_response()).await?.into_response())
    };
    placing.await.unwrap_or_else(|error| {
        eprintln!("error: {}", ferrybus::Error::describe(&*error));
        claim.release();
        StatusCode::SERVICE_UNAVAILABLE.into_response()
    })
}

/// Only a saga can be cancelled, and only before its payment.
async fn withdraw(State(shop): State<Shop>, Path(id): Path<String>) -> StatusCode {
    let cancelling = async {
        let mut tx = shop.ledger.pool.begin().await?;
        let status = match shop.checkouts.cancel(&mut tx, &id).await {
            Ok(true) => StatusCode::ACCEPTED,
            Ok(false) => StatusCode::CONFLICT,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Config) => {
                StatusCode::NOT_FOUND
            }
            Err(error) => return Err(error.into()),
        };
        anyhow::Ok(tx.commit().await.map(|()| status)?)
    };
    cancelling.await.unwrap_or_else(|error| {
        eprintln!("error: {}", ferrybus::Error::describe(&*error));
        StatusCode::SERVICE_UNAVAILABLE
    })
}

/// `after` is the `next` of the page before.
#[derive(Deserialize)]
struct Page<T> {
    after: Option<T>,
}

fn answer(found: sqlx::Result<Value>) -> Response {
    match found {
        Ok(page) => Json(page).into_response(),
        Err(sqlx::Error::RowNotFound) => StatusCode::NOT_FOUND.into_response(),
        Err(error) => {
            eprintln!("error: {error}");
            StatusCode::SERVICE_UNAVAILABLE.into_response()
        }
    }
}

async fn list(State(ledger): State<Ledger>, Query(page): Query<Page<String>>) -> Response {
    answer(read_models::summaries(&ledger.pool, &page.after.unwrap_or_default()).await)
}

async fn show(
    State(ledger): State<Ledger>,
    Path(id): Path<String>,
    Query(page): Query<Page<i64>>,
) -> Response {
    answer(read_models::detail(&ledger.pool, &id, page.after.unwrap_or_default()).await)
}

/// Serves until Ctrl-C or SIGTERM.
pub async fn serve(shop: &Shop, address: SocketAddr) -> Result<()> {
    // A real shop would take the client from its authentication.
    let keys = IdempotencyLayer::open(shop.ledger.pool.clone(), |request| {
        Some(request.headers.get("x-client")?.to_str().ok()?.to_owned())
    });
    let app = Router::new()
        .route("/orders", post(place).layer(keys.await?).get(list))
        .route("/orders/{id}", get(show).merge(delete(withdraw).with_state(shop.clone())))
        .with_state(shop.ledger.clone());
    let listener = TcpListener::bind(address).await?;
    println!("http://{}/orders", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(ferrybus::shutdown_signal()).await?)
}
