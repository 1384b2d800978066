//! What every call of the page takes and returns.

use std::sync::Arc;

use anyhow::anyhow;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::state::Console;

pub(super) type Shared = State<Arc<Console>>;

pub(super) type Answer = Result<Json<Value>, Refusal>;

pub(super) struct Refusal(StatusCode, anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, ferrybus::Error::describe(&*self.1)).into_response()
    }
}

pub(super) fn may_change(console: &Console) -> Result<(), Refusal> {
    match console.read_only {
        true => Err(Refusal(StatusCode::FORBIDDEN, anyhow!("the console is read-only"))),
        false => Ok(()),
    }
}
