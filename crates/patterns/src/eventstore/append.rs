//! Inserting events. The primary key decides between writers, so no lock or stream row is needed.

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::Statement;
use ferrybus_database::{Database, Dialect};
use uuid::Uuid;

use crate::eventstore::event::{Encoded, PAGE, signed};

macro_rules! insert {
    ($($rest:literal),*) => {
        concat!(
            "INSERT INTO ferrybus_events (aggregate, aggregate_id, causation_id, correlation_id, user_id,
                version, id, type, type_version, data, recorded_at) SELECT $1, $2, $3, $4, $5, ",
            $($rest),*
        )
    };
}

/// A loser waits for the winner's commit and then inserts nothing, which leaves its transaction usable.
const BEGINNING: &str = insert!(
    "$6 + 1, $7, $8, $9, $10, {now} WHERE true ON CONFLICT DO NOTHING RETURNING recorded_at"
);
/// It needs the event before it, so a stream has no gaps and its time never goes back.
const NEXT: &str = insert!(
    "$6 + 1, $7, $8, $9, $10, CASE WHEN recorded_at > {now} THEN recorded_at ELSE {now} END ",
    "FROM ferrybus_events WHERE aggregate = $1 AND aggregate_id = $2 AND version = $6 ",
    "ON CONFLICT DO NOTHING RETURNING recorded_at"
);
/// Nobody else can follow an event that is not committed, so these meet no conflict.
const REST_ON_POSTGRES: &str = insert!(
    "$6 + place, event ->> 0, event ->> 1, CAST(event ->> 2 AS bigint), event ->> 3, $8 ",
    "FROM jsonb_array_elements(CAST($7 AS jsonb)) WITH ORDINALITY AS list (event, place) ORDER BY place"
);
const REST_ON_SQLITE: &str = insert!(
    "$6 + key + 1, value ->> 0, value ->> 1, value ->> 2, value ->> 3, $8 FROM json_each($7) ORDER BY key"
);

/// What the events of one append have in common.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    pub causation_id: Option<String>,
    pub correlation_id: Option<String>,
    pub user_id: Option<String>,
}

/// Returns `false` on a conflict. More than one event needs a transaction.
pub(crate) async fn insert<DB: Database>(
    connection: &mut DB::Connection,
    (aggregate, id): (&str, &str),
    metadata: &Metadata,
    expected: u64,
    events: &[Encoded],
) -> Result<bool> {
    let Some(((event_type, type_version, data), rest)) = events.split_first() else {
        return Ok(version::<DB>(connection, (aggregate, id)).await? == expected);
    };
    let after = |sql, version: u64| {
        let statement = Statement::new(sql).text(aggregate).text(id);
        let statement = statement.text(metadata.causation_id.as_deref());
        let statement = statement.text(metadata.correlation_id.as_deref());
        statement.text(metadata.user_id.as_deref()).number(signed(version))
    };
    let first = after(if expected == 0 { BEGINNING } else { NEXT }, expected)
        .text(&*Uuid::now_v7().to_string())
        .text(&**event_type)
        .number(i64::from(*type_version))
        .text(&**data);
    let Some(inserted) = first.on::<DB>(connection).await?.pop() else { return Ok(false) };
    let is_sqlite = DB::dialect(connection) == Dialect::Sqlite;
    let sql = if is_sqlite { REST_ON_SQLITE } else { REST_ON_POSTGRES };
    for (version, page) in (expected + 1..).step_by(PAGE / 5).zip(rest.chunks(PAGE / 5)) {
        let rows =
            page.iter().map(|event| (Uuid::now_v7().to_string(), &event.0, event.1, &event.2));
        let list = serde_json::to_string(&Vec::from_iter(rows))
            .map_err(|cause| Error::new(ErrorKind::InvalidMessage, cause.to_string()))?;
        after(sql, version).text(&*list).number(inserted.number(0)?).on::<DB>(connection).await?;
    }
    Ok(true)
}

pub(crate) async fn version<DB: Database>(
    connection: &mut DB::Connection,
    (aggregate, id): (&str, &str),
) -> Result<u64> {
    let last = Statement::new(
        "SELECT version FROM ferrybus_events WHERE aggregate = $1 AND aggregate_id = $2 ORDER BY version DESC LIMIT 1",
    );
    let rows = last.text(aggregate).text(id).on::<DB>(connection).await?;
    rows.first().map_or(Ok(0), |row| Ok(row.number(0)? as u64))
}
