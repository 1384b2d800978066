//! A group's documents, each the one message of a subject.

use std::sync::Arc;

use async_nats::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ferrybus_adapter_kit::{VersionedStore, found, unless};
use ferrybus_core::adapter::async_trait;
use ferrybus_core::{ErrorKind, Result};
use serde_json::{Value, json};

use crate::connection::{Connection, failed};

/// The connection, and the stream's name.
pub(crate) struct State(pub Arc<Connection>, pub String);

#[async_trait]
impl VersionedStore for State {
    async fn get(&self, key: &str) -> Result<Option<(Bytes, u64)>> {
        let Self(connection, stream) = self;
        let last = json!({"last_by_subj": format!("{stream}.{key}")});
        let [get, info] = ["MSG.GET", "INFO"].map(|verb| format!("STREAM.{verb}.{stream}"));
        let Some(answer) = found(connection.api(&get, last).await)? else {
            return connection.api(&info, Value::Null).await.map(|_| None);
        };
        let value = BASE64_STANDARD.decode(answer["message"]["data"].as_str().unwrap_or_default());
        let value = value.map_err(|cause| failed(ErrorKind::Format, cause))?;
        Ok(answer["message"]["seq"].as_u64().map(|version| (value.into(), version)))
    }

    async fn compare_and_set(&self, key: &str, version: Option<u64>, value: Bytes) -> Result<bool> {
        let (subject, mut headers) = (format!("{}.{key}", self.1), HeaderMap::new());
        headers.insert("Nats-Expected-Last-Subject-Sequence", version.unwrap_or(0).to_string());
        Ok(unless(ErrorKind::Conflict, self.0.request(subject, headers, value).await)?.is_some())
    }
}
