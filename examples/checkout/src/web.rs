//! `POST /orders`, which a client can safely repeat with the same `Idempotency-Key`.

use std::net::SocketAddr;

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use ferrybus::idempotency::{Claim, IdempotencyLayer};
use serde_json::json;
use tokio::net::TcpListener;

use crate::events::OrderSubmitted;
use crate::ledger::Ledger;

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
        eprintln!("error: {error:#}");
        claim.release();
        StatusCode::SERVICE_UNAVAILABLE.into_response()
    })
}

/// Serves until Ctrl-C.
pub async fn serve(ledger: Ledger, address: SocketAddr) -> Result<()> {
    // A real shop would take the client from its authentication.
    let keys = IdempotencyLayer::open(ledger.pool.clone(), |request| {
        Some(request.headers.get("x-client")?.to_str().ok()?.to_owned())
    });
    let app = Router::new().route("/orders", post(place)).layer(keys.await?).with_state(ledger);
    let listener = TcpListener::bind(address).await?;
    println!("http://{}/orders", listener.local_addr()?);
    Ok(axum::serve(listener, app)
        .with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) })
        .await?)
}
