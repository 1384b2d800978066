//! The outbox from tokio-postgres and psql, beside sqlx.

use std::process::Command;
use std::time::{Duration, SystemTime};

use ferrybus::adapter::stable_hash;
use ferrybus::database::Dialect;
use ferrybus::outbox::{Insert, Outbox, OutboxExt, Value};
use ferrybus::sqlx::{self, AnyPool, AssertSqlSafe};
use ferrybus::{Context, HandlerResult, IntegrationEvent, Message, Topic};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, NoTls, Transaction};

use crate::common::{self, eventually};
use crate::{connect, count, postgres_urls};

const ORDERS: Topic = Topic::ordered("orders");

#[derive(Debug, PartialEq, Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", version = 2, topic = ORDERS, key = customer)]
struct Placed {
    customer: String,
    by: String,
}

fn placed(by: &str) -> Placed {
    Placed { customer: "Zoë".into(), by: by.into() }
}

async fn client(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.expect("a connection");
    tokio::spawn(connection);
    client
}

async fn execute(tx: &Transaction<'_>, insert: &Insert) -> Result<u64, tokio_postgres::Error> {
    let values = insert.values().iter().map(|value| match value {
        Value::Integer(number) => number as &(dyn ToSql + Sync),
        Value::Text(text) => text,
        Value::Bytes(bytes) => bytes,
    });
    tx.execute(insert.sql(), &Vec::from_iter(values)).await
}

/// Returns what it printed, or its error.
fn psql(url: &str, sql: &str) -> Result<String, String> {
    let arguments = [
        "control",
        "postgres",
        "psql",
        "--dbname",
        url,
        "--no-align",
        "--tuples-only",
        "--command",
        sql,
    ];
    let output = Command::new("../../scripts/brokers").args(arguments).output().expect("it runs");
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Relays the outbox to a typed handler, until that has had so many events.
async fn relayed(pool: &AnyPool, events: usize) -> Vec<(Placed, Message)> {
    async fn note(event: Placed, cx: Context<UnboundedSender<(Placed, Message)>>) -> HandlerResult {
        Ok(cx.state().send((event, cx.message().clone()))?)
    }
    let (bus, (seen, mut calls)) =
        (ferrybus::connect("memory://").await.expect("a bus"), unbounded_channel());
    let consumer = bus
        .consumer("g")
        .state(seen)
        .on(note)
        .max_messages(events)
        .start()
        .await
        .expect("a consumer");
    let relay = Outbox::open(pool.clone()).await.expect("an outbox").relay(&bus);
    relay
        .run_until(tokio::time::timeout(Duration::from_secs(90), consumer.stopped()))
        .await
        .expect("a relay");
    std::iter::from_fn(|| calls.try_recv().ok()).collect()
}

async fn until_a_writer_waits(pool: &AnyPool) {
    let key = stable_hash("orders/Zoë".as_bytes());
    let waiting =
        format!("pg_locks WHERE NOT granted AND locktype = 'advisory' AND objid = {}", key as u32);
    eventually("a writer to wait for its turn", async || count(pool, &waiting).await > 0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres, pgbouncer"]
async fn three_clients_take_turns_at_a_key_and_reach_a_typed_handler_in_order() {
    for url in postgres_urls().await {
        let (pool, mut other) = (connect(&url).await, client(&url).await);
        Outbox::open(pool.clone()).await.unwrap();
        let insert = |by| Insert::event(Dialect::Postgres, &placed(by)).unwrap();
        let undone = other.transaction().await.unwrap();
        execute(&undone, &insert("nobody")).await.unwrap();
        undone.rollback().await.unwrap();

        let mut first = pool.begin().await.unwrap();
        first.publish(&placed("sqlx")).await.unwrap();
        let (second, insert) = (other.transaction().await.unwrap(), insert("tokio-postgres"));
        let committing = async {
            until_a_writer_waits(&pool).await;
            first.commit().await.unwrap();
        };
        tokio::join!(execute(&second, &insert), committing).0.unwrap();
        let sql = r#"SELECT ferrybus_outbox_publish(topic => 'orders', ordered => true, type => 'order.placed', version => 2,
            key => U&'Zo\00EB', payload => '{"customer":"Zo\u00eb","by":"psql"}', headers => '{"tenant":"a''b","none":null}')"#;
        let third = tokio::task::spawn_blocking(move || psql(&url, sql));
        until_a_writer_waits(&pool).await;
        second.commit().await.unwrap();
        let id = third.await.unwrap().unwrap();

        let (events, messages): (Vec<_>, Vec<_>) = relayed(&pool, 3).await.into_iter().unzip();
        assert_eq!(events, ["sqlx", "tokio-postgres", "psql"].map(placed));
        let last = &messages[2];
        assert_eq!(
            (last.id(), last.source(), last.key()),
            (Some(&*id), Some("/sql"), messages[0].key())
        );
        assert_eq!(last.headers().get_str("tenant"), Some("a'b"));
        assert!(last.headers().iter().any(|header| header == ("none", None)));
        assert!(last.time().unwrap() >= messages[0].time().unwrap());
    }
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn the_hash_in_sql_is_the_one_in_rust() {
    let url = common::postgres().await;
    let pool = connect(&url).await;
    Outbox::open(pool.clone()).await.unwrap();
    for length in 0..200 {
        let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(length));
        let hash = sqlx::query_scalar::<_, i64>("SELECT ferrybus_stable_hash($1)").bind(&bytes);
        assert_eq!(hash.fetch_one(&pool).await.unwrap() as u64, stable_hash(&bytes), "{bytes:?}");
    }
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn other_clients_can_schedule_and_are_told_what_is_wrong() {
    let url = common::postgres().await;
    let (pool, mut other) = (connect(&url).await, client(&url).await);
    let outbox = Outbox::open(pool.clone()).await.unwrap();
    outbox.set_max_message_bytes(1000).await.unwrap();
    for (arguments, words) in [
        ("'orders', true, 't', '{}'", "needs a key"),
        ("'a--b', false, 't', '{}'", "name"),
        ("'jobs', NULL, 't', '{}'", "NULL"),
        ("'jobs', false, 't'", "payload"),
        ("'jobs', false, 't', '{'", "json"),
        ("'jobs', false, 't', '{}', headers => '[]'", "object"),
        (r#"'jobs', false, 't', '{}', headers => '{"ferrybus-key":1}'"#, "ferrybus-key"),
        (r#"'jobs', false, 't', '{}', headers => '{"ce_id":1}'"#, "ce_id"),
        (r#"'jobs', false, 't', '{}', headers => '{"ce_time":null}'"#, "ce_time"),
        (r#"'jobs', false, 't', '{}', headers => '{"ce_time":"tomorrow"}'"#, "ce_time"),
        (r#"'jobs', false, 't', '{}', headers => '{"ce_time":"2030-02-30T12:00:00Z"}'"#, "02-30"),
        ("'jobs', false, 't', to_json(repeat('x', 1000))", "the limit is 1000"),
    ] {
        let error =
            psql(&url, &format!("SELECT ferrybus_outbox_publish({arguments})")).unwrap_err();
        assert!(error.lines().next().unwrap().contains(words), "{arguments}: {error}");
    }
    let large = Insert::event(Dialect::Postgres, &placed(&"x".repeat(1000))).unwrap();
    let error = execute(&other.transaction().await.unwrap(), &large).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::PROGRAM_LIMIT_EXCEEDED));

    let (tx, tomorrow) =
        (other.transaction().await.unwrap(), SystemTime::now() + Duration::from_secs(86_400));
    execute(&tx, &Insert::event_at(Dialect::Postgres, tomorrow, &placed("a")).unwrap())
        .await
        .unwrap();
    tx.commit().await.unwrap();
    let later = r"'jobs', false, 't', payload_bytes => '\x00ff', publish_at => now() + '1 day'";
    let later = format!(r#"{later}, headers => '{{"ce_time":"2030-01-31T12:00:00.5+01:00"}}'"#);
    psql(&url, &format!("SELECT ferrybus_outbox_publish({later})")).unwrap();
    let status = outbox.status().await.unwrap();
    assert_eq!((status.scheduled, status.backlog), (2, 0));
}

#[tokio::test]
async fn the_statement_for_sqlite_adds_a_row_and_fails_over_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let pool = connect(&format!("sqlite://{}/app.db", folder.path().display())).await;
    Outbox::open(pool.clone()).await.unwrap().set_max_message_bytes(1000).await.unwrap();
    let add = async |by: &str| {
        let insert = Insert::event(Dialect::Sqlite, &placed(by)).unwrap();
        let query = sqlx::query(AssertSqlSafe(insert.sql()));
        let query = insert.values().iter().fold(query, |query, value| match value {
            Value::Integer(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        });
        query.execute(&pool).await.map(drop).map_err(|error| error.to_string())
    };
    assert!(add(&"x".repeat(1000)).await.unwrap_err().contains("too large"));
    add("small").await.unwrap();
    assert_eq!(relayed(&pool, 1).await[0].0, placed("small"));
}
