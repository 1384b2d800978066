//! A dead letter as a row of a table, or as a line of JSON.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus::DeadLetter;
use serde_json::{Value, json};

use crate::terminal::printable;

pub fn heading() -> String {
    columns(["ID", "LAST FAILED", "KIND", "TRIES", "KEY", "REASON"])
}

fn columns([id, time, kind, tries, key, reason]: [&str; 6]) -> String {
    format!("{id:36}  {time:20}  {kind:11}  {tries:>5}  {key:16}  {reason}")
}

fn excerpt(bytes: &[u8], width: usize) -> String {
    let text = printable(&bytes[..bytes.len().min(4 * width + 4)]);
    if text.chars().count() <= width {
        text
    } else {
        text.chars().take(width - 1).chain(['…']).collect()
    }
}

pub fn row(letter: &DeadLetter) -> String {
    let failure = letter.failure();
    columns([
        &printable(letter.id().as_bytes()),
        &humantime::format_rfc3339_seconds(failure.last_failed_at()).to_string(),
        failure.kind().as_str(),
        &failure.attempts().to_string(),
        &excerpt(letter.message().key().map_or(b"-", |key| key), 16),
        &excerpt(failure.reason().as_bytes(), 100),
    ])
}

/// Sets `name` to the text. Bytes that are not UTF-8 go in `NAME_base64`, and `name` is then null.
fn with_bytes(mut object: Value, name: &str, bytes: Option<&[u8]>) -> Value {
    object[name] = json!(bytes.and_then(|bytes| str::from_utf8(bytes).ok()));
    if let Some(bytes) = bytes.filter(|_| object[name].is_null()) {
        object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into();
    }
    object
}

pub fn json_line(letter: &DeadLetter) -> String {
    let (message, failure) = (letter.message(), letter.failure());
    let time = |time: SystemTime| humantime::format_rfc3339_millis(time).to_string();
    let history = failure.history().iter().map(|attempt| {
        json!({
            "attempt": attempt.number(),
            "failed_at": time(attempt.failed_at()),
            "duration_ms": attempt.duration().as_micros() as f64 / 1000.0,
            "kind": attempt.kind().as_str(),
            "reason": attempt.reason(),
        })
    });
    let headers = message
        .headers()
        .iter()
        .map(|(name, value)| with_bytes(json!({ "name": name }), "value", value));
    let line = json!({
        "id": letter.id(),
        "message_id": message.id(),
        "type": message.event_type(),
        "topic": failure.topic(),
        "group": failure.group(),
        "kind": failure.kind().as_str(),
        "reason": failure.reason(),
        "attempts": failure.attempts(),
        "first_failed_at": time(failure.first_failed_at()),
        "last_failed_at": time(failure.last_failed_at()),
        "history": Value::from_iter(history),
        "headers": Value::from_iter(headers),
    });
    let line = with_bytes(line, "key", message.key().map(|key| &key[..]));
    let line =
        with_bytes(line, "payload", message.payload().map(|payload| &payload[..])).to_string();
    // JSON lets DEL and the C1 controls stand, and terminals obey them.
    let mut safe = String::with_capacity(line.len());
    for c in line.chars() {
        if c.is_control() { safe += &format!("\\u{:04x}", u32::from(c)) } else { safe.push(c) }
    }
    safe
}
