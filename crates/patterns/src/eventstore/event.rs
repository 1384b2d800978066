//! An event as a row, and as its aggregate's type.

use std::collections::BTreeMap;
use std::time::SystemTime;

use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use ferrybus_database::Database;
use ferrybus_database::{Row, Statement};
use serde_json::value::RawValue;

use crate::eventstore::Aggregate;

const MOST_BYTES: usize = 1 << 20;
/// How many events are in memory at a time.
pub(crate) const PAGE: usize = 500;

macro_rules! select_events {
    ($rest:literal) => {
        concat!(
            "SELECT aggregate, aggregate_id, version, id, type, type_version, data, recorded_at,
                causation_id, correlation_id, user_id, position FROM ferrybus_events ",
            $rest
        )
    };
}

/// An event as it was stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredEvent {
    /// Its aggregate's [name](Aggregate::NAME).
    pub aggregate: String,
    /// Which of that aggregate's streams it is in.
    pub aggregate_id: String,
    /// Its place in that stream, from 1.
    pub version: u64,
    /// A UUID.
    pub id: String,
    /// The name of its variant.
    pub event_type: String,
    /// The version of that type, for [upcasters](crate::eventstore::Upcaster).
    pub type_version: u32,
    /// Its fields, as JSON.
    pub data: String,
    /// By the database's clock, and never before the event that it follows.
    pub time: SystemTime,
    /// The id of the message or request that led to it.
    pub causation_id: Option<String>,
    /// The id that it shares with a whole chain of messages.
    pub correlation_id: Option<String>,
    /// Who asked for it.
    pub user_id: Option<String>,
}

impl StoredEvent {
    /// Reads it as an event of `A`, through that aggregate's upcasters.
    pub fn decode<A: Aggregate>(&self) -> Result<A::Event> {
        let Self { aggregate, aggregate_id, version, event_type, .. } = self;
        let decoded = match aggregate == A::NAME {
            true => decode::<A>(event_type, self.type_version, &self.data),
            false => Err(format!("it is no event of `{}`", A::NAME).into()),
        };
        decoded.map_err(|cause| {
            let event = format!("event {version} of {aggregate} {aggregate_id:?}, `{event_type}`");
            Error::new(ErrorKind::Format, format!("cannot read {event}: {cause}"))
        })
    }

    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            aggregate: row.string(0)?,
            aggregate_id: row.string(1)?,
            version: row.number(2)? as u64,
            id: row.string(3)?,
            event_type: row.string(4)?,
            type_version: row.number(5)? as u32,
            data: row.string(6)?,
            time: row.time(7)?,
            causation_id: row.text(8)?,
            correlation_id: row.text(9)?,
            user_id: row.text(10)?,
        })
    }
}

/// Fits a version or a position into a column.
pub(crate) fn signed(number: u64) -> i64 {
    number.min(i64::MAX as u64 / 2) as i64
}

/// The next events of a stream.
pub(crate) async fn page_of_stream<DB: Database>(
    connection: &mut DB::Connection,
    (aggregate, id): (&str, &str),
    after: u64,
    until: u64,
) -> Result<Vec<StoredEvent>> {
    let page = Statement::new(select_events!(
        "WHERE aggregate = $1 AND aggregate_id = $2 AND version > $3 AND version <= $4 ORDER BY version"
    ));
    let until = until.min(after.saturating_add(PAGE as u64));
    let page = page.text(aggregate).text(id).number(signed(after)).number(signed(until));
    page.on::<DB>(connection).await?.iter().map(StoredEvent::read).collect()
}

/// The next events of all streams, with their positions.
pub(crate) async fn page_of_all<DB: Database>(
    connection: &mut DB::Connection,
    after: i64,
    most: usize,
) -> Result<Vec<(i64, StoredEvent)>> {
    let page = Statement::new(select_events!("WHERE position > $1 ORDER BY position LIMIT $2"));
    let rows = page.number(after).number(most as i64).on::<DB>(connection).await?;
    rows.iter().map(|row| Ok((row.number(11)?, StoredEvent::read(row)?))).collect()
}

/// An event's type, that type's version, and its data.
pub type Encoded = (String, u32, String);

fn newest_version<A: Aggregate>(event_type: &str) -> u32 {
    let own = A::UPCASTERS.iter().filter(|upcaster| upcaster.event_type == event_type);
    own.map(|upcaster| upcaster.from.saturating_add(1)).max().unwrap_or(1)
}

/// Takes an event apart, as it is stored.
pub fn encode<A: Aggregate>(event: &A::Event) -> Result<Encoded> {
    let refusal = |kind, cause: &dyn std::fmt::Display| {
        Error::new(kind, format!("cannot store an event of `{}`: {cause}", A::NAME))
    };
    let invalid = |cause: BoxError| refusal(ErrorKind::InvalidMessage, &cause);
    let json = serde_json::to_string(event).map_err(|cause| invalid(cause.into()))?;
    if json.len() > MOST_BYTES {
        let size = format!("it has {} bytes, and the limit is 1 MiB", json.len());
        return Err(refusal(ErrorKind::TooLarge, &size));
    }
    let (event_type, data) = split(&json).map_err(invalid)?;
    let version = newest_version::<A>(&event_type);
    // One such event, as with a NaN in it, would keep its stream from ever loading.
    decode::<A>(&event_type, version, data).map_err(|cause| {
        invalid(format!("`{event_type}` could not be read back: {cause}").into())
    })?;
    Ok((event_type, version, data.to_owned()))
}

fn split(json: &str) -> Result<(String, &str), BoxError> {
    if let Ok(unit_variant) = serde_json::from_str(json) {
        return Ok((unit_variant, "null"));
    }
    let mut tagged: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    match tagged.pop_first() {
        Some((variant, data)) if tagged.is_empty() => Ok((variant, data.get())),
        _ => Err("its type must be an enum with serde's default tagging".into()),
    }
}

/// Upcasts stored data, and puts its event together.
pub fn decode<A: Aggregate>(
    event_type: &str,
    version: u32,
    data: &str,
) -> Result<A::Event, BoxError> {
    let (tag, newest) = (serde_json::to_string(event_type)?, newest_version::<A>(event_type));
    if version > newest {
        return Err(format!("it is of version {version}, and this program knows {newest}").into());
    } else if version == newest {
        return Ok(serde_json::from_str(&format!("{{{tag}:{data}}}"))?);
    }
    let mut data = serde_json::from_str(data)?;
    for from in version..newest {
        let upcaster = A::UPCASTERS
            .iter()
            .find(|upcaster| (upcaster.event_type, upcaster.from) == (event_type, from))
            .ok_or_else(|| format!("there is no upcaster from version {from}"))?;
        (upcaster.rewrite)(&mut data)
            .map_err(|cause| format!("upcasting version {from}: {cause}"))?;
    }
    Ok(serde_json::from_str(&format!("{{{tag}:{data}}}"))?)
}
