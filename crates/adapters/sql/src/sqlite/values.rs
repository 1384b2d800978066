//! Times and lists, as the tables keep them.

use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::unix_millis;
use ferrybus_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) fn in_time(from_now: Duration) -> i64 {
    unix_millis(SystemTime::now() + from_now) as i64
}

pub(super) fn now() -> i64 {
    in_time(Duration::ZERO)
}

/// SQLite has no arrays, and `json_each` takes a list of any length in one prepared statement.
pub(super) fn to_json(list: &[impl Serialize]) -> String {
    serde_json::to_string(list).expect("lists of numbers and strings can be written")
}

pub(super) fn from_json<T: DeserializeOwned>(json: &str) -> Result<Vec<T>> {
    serde_json::from_str(json).map_err(|cause| {
        Error::new(ErrorKind::Format, format!("a list in the ferrybus tables is damaged: {cause}"))
    })
}
