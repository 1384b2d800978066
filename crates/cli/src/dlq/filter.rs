use std::time::SystemTime;

use clap::Args;
use ferrybus::DeadLetter;
use jiff::Timestamp;
use jiff::tz::TimeZone;

const KINDS: [&str; 8] =
    ["transient", "permanent", "undecodable", "unhandled", "panic", "timeout", "crash", "unknown"];

/// A dead letter must pass all that are given.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// The kind of failure
    #[arg(long, value_parser = KINDS)]
    kind: Option<String>,
    /// Text in the reason or the payload
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    contains: Option<String>,
    /// The event type
    #[arg(long = "type", value_name = "T")]
    event_type: Option<String>,
    /// The message's key
    #[arg(long, value_name = "K")]
    key: Option<String>,
    /// Last failed at or after this: an age such as 2h, a date in UTC, or an RFC 3339 time
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<SystemTime>,
    /// Last failed before this
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<SystemTime>,
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let age = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let civil = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
    let absolute = || text.parse::<Timestamp>().ok().or_else(civil)?.try_into().ok();
    age().or_else(absolute).ok_or("write it like 2h, 2026-12-24 or 2026-12-24T18:30:00+01:00")
}

impl Filter {
    pub fn accepts(&self, letter: &DeadLetter) -> bool {
        let (message, failure) = (letter.message(), letter.failure());
        let holds = |text: &String| {
            failure.reason().contains(text)
                || String::from_utf8_lossy(message.body()).contains(text)
        };
        self.kind.as_ref().is_none_or(|kind| kind == failure.kind().as_str())
            && self.event_type.as_ref().is_none_or(|name| message.event_type() == Some(name))
            && self.key.as_ref().is_none_or(|key| message.key().is_some_and(|actual| actual == key))
            && self.since.is_none_or(|since| failure.last_failed_at() >= since)
            && self.until.is_none_or(|until| failure.last_failed_at() < until)
            && self.contains.as_ref().is_none_or(holds)
    }
}
