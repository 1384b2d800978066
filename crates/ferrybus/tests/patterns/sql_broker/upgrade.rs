//! Stored databases, and an upgrade while an instance of schema 1 is still running.

use ferrybus::adapter::{Adapter, stable_hash};
use ferrybus::sqlx::{self, AnyPool, AssertSqlSafe};
use ferrybus::{Bus, Message, Topic};

use super::{acknowledge, adapter, join, on_each_url, own_database, receive, text};
use crate::common;
use crate::{connect, is_sqlite, run};

const ORDERS: Topic = Topic::ordered("orders");

/// Instance 1 of group `g` holds `a1`, and `b1` was released by one that died. Group `h` is behind.
/// The last message has been finished.
async fn load_schema_1(pool: &AnyPool) {
    let is_sqlite = is_sqlite(pool).await;
    let dialect = if is_sqlite { "sqlite" } else { "postgres" };
    let path = format!("../adapters/sql/src/{dialect}/schema-1.sql");
    run(pool, &std::fs::read_to_string(path).expect("a file")).await;
    let (due, later) = if is_sqlite { ("0", "1 << 50") } else { ("'-infinity'", "'infinity'") };
    let rows = format!(
        "CREATE TABLE ferrybus_schema (part text PRIMARY KEY, version integer NOT NULL);
        INSERT INTO ferrybus_schema VALUES ('broker', 1);
        INSERT INTO ferrybus_topics VALUES ('orders', true);
        INSERT INTO ferrybus_queues (topic, group_name) VALUES ('orders', 'g'), ('orders', 'h');
        INSERT INTO ferrybus_instances (group_name, joined_at, renewed_at, expires_at) VALUES ('g', {due}, {due}, {later})"
    );
    run(pool, &rows).await;
    let messages = [
        (2, "a0", "NULL", 0),
        (1, "a1", "1", 0),
        (1, "b1", "NULL", 1),
        (1, "a2", "NULL", 0),
        (1, "b2", "NULL", 0),
        (1, "c1", "NULL", 0),
    ];
    for (queue, payload, owner, redeliveries) in messages {
        let (key, payload) = (&payload.as_bytes()[..1], payload.as_bytes());
        let hash = format!(", {}", stable_hash(key) as i64);
        let (column, hash) = if is_sqlite { ("", "") } else { (", key_hash", &*hash) };
        let insert = format!(
            "INSERT INTO ferrybus_messages (queue, due_at, owner, redeliveries, key, headers, payload{column})
            VALUES ({queue}, {due}, {owner}, {redeliveries}, $1, $2, $3{hash})"
        );
        let insert = sqlx::query(AssertSqlSafe(insert)).bind(key).bind(&b""[..]).bind(payload);
        insert.execute(pool).await.expect("a row");
    }
    run(pool, "DELETE FROM ferrybus_messages WHERE id = 6").await;
}

#[tokio::test]
async fn each_group_keeps_its_backlog_and_an_old_instance_its_keys_until_its_lease_ends() {
    on_each_url(async |url| {
        let pool = connect(url).await;
        load_schema_1(&pool).await;
        let sql = adapter(url).await;
        let new = Message::new("a3").with_key("a");
        sql.sender(&ORDERS).await.unwrap().send(&[new]).await.remove(0).unwrap();
        let (g, h) = (join(&sql, &ORDERS, "g").await, join(&sql, &ORDERS, "h").await);
        let take = async |instance, count| {
            let mut seen = Vec::new();
            while seen.len() < count {
                let deliveries = receive(instance, 10, 1000).await;
                seen.extend(deliveries.iter().map(|it| {
                    format!("{} {} at {}", text(it), it.redeliveries, it.position.unwrap())
                }));
                acknowledge(instance, &deliveries).await;
            }
            seen
        };
        assert_eq!(take(&*g, 2).await, ["b1 1 at 3", "b2 0 at 5"]);
        assert_eq!(take(&*h, 2).await, ["a0 0 at 1", "a3 0 at 7"]);
        let expire = match is_sqlite(&pool).await {
            true => "DELETE FROM ferrybus_instances WHERE id = 1",
            false => "UPDATE ferrybus_instances SET expires_at = '-infinity' WHERE id = 1",
        };
        run(&pool, expire).await;
        g.extend(&[]).await.unwrap();
        assert_eq!(take(&*g, 3).await, ["a1 1 at 2", "a2 0 at 4", "a3 0 at 7"]);
        assert_eq!(sql.counts("orders", "g").await.unwrap().backlog, Some(0));
    })
    .await;
}

/// These are the statements by which the first release publishes, joins, renews, fetches and settles.
#[tokio::test]
async fn an_old_instance_is_told_to_upgrade_and_changes_nothing() {
    let on_sqlite = [
        "INSERT INTO ferrybus_messages (queue, due_at, key, headers, payload) VALUES (1, 0, NULL, x'', x'')",
        "INSERT INTO ferrybus_instances (group_name, joined_at, renewed_at, expires_at) VALUES ('g', 0, 0, 0)",
        "UPDATE ferrybus_instances SET renewed_at = 1, expires_at = 2 WHERE id = 1",
    ];
    let on_postgres = [
        "SELECT ferrybus_publish('orders', '{1}', '{a}', '{a}', '{a}')",
        "SELECT ferrybus_reap(NULL)",
        "SELECT ferrybus_renew(1, 10)",
        "SELECT ferrybus_claim(1, 1, true, 10, 1000)",
        "INSERT INTO ferrybus_messages (queue, due_at, key_hash, headers) VALUES (1, now(), 0, '')",
        "SELECT ferrybus_acknowledge(1, '{2}')",
        "SELECT ferrybus_retry(1, '{2}', '{1}', '{a}')",
        "SELECT ferrybus_bury(1, '{2}', '{a}', '{a}')",
        "SELECT ferrybus_resolve(1, true, '{a}', '{1}', '{a}', '{a}', '{a}')",
    ];
    on_each_url(async |url| {
        let pool = connect(url).await;
        load_schema_1(&pool).await;
        let sql = adapter(url).await;
        for statement in if is_sqlite(&pool).await { &on_sqlite[..] } else { &on_postgres } {
            let error = sqlx::raw_sql(*statement).execute(&pool).await.expect_err(statement);
            assert!(error.to_string().contains("this ferrybus knows 1; upgrade it"), "{error}");
        }
        assert_eq!(sql.counts("orders", "g").await.unwrap().backlog, Some(4));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_role_with_the_grants_of_schema_1_works_and_frees_space() {
    let (url, role) = (own_database().await, format!("r{:08x}", fastrand::u32(..)));
    let pool = connect(&url).await;
    load_schema_1(&pool).await;
    let grants = format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'x';
        GRANT SELECT ON ferrybus_schema, ferrybus_topics, ferrybus_queues TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ferrybus_instances, ferrybus_messages, ferrybus_dead_letters TO {role}"
    );
    run(&pool, &grants).await;
    adapter(&url).await.close().await;
    let sql = adapter(&format!("{url}&user={role}&password=x&provision=false")).await;
    let instance = join(&sql, &ORDERS, "h").await;
    acknowledge(&*instance, &receive(&*instance, 1, 1000).await).await;
    run(&pool, "DELETE FROM ferrybus_queues WHERE group_name = 'g'").await;
    sql.sender(&ORDERS)
        .await
        .unwrap()
        .send(&[Message::new("new").with_key("a")])
        .await
        .remove(0)
        .unwrap();
    acknowledge(&*instance, &receive(&*instance, 1, 1000).await).await;
    run(&pool, "UPDATE ferrybus_segments SET changed_at = now() - interval '1 hour'").await;
    common::eventually("an empty log", async || crate::count(&pool, "ferrybus_log").await == 0)
        .await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn an_upgrade_stays_in_the_schema_of_the_tables_which_can_then_be_renamed() {
    let url = own_database().await;
    let pool = connect(&url).await;
    load_schema_1(&pool).await;
    run(&pool, "CREATE SCHEMA first").await;
    adapter(&format!("{url}&options=-c%20search_path%3Dfirst,public")).await.close().await;
    let rest = "DROP SCHEMA first; DELETE FROM ferrybus_queues WHERE group_name = 'g';
        UPDATE ferrybus_segments SET changed_at = now() - interval '1 hour'; ALTER SCHEMA public RENAME TO bus";
    run(&pool, rest).await;
    let sql = adapter(&format!("{url}&options=-c%20search_path%3Dbus")).await;
    let instance = join(&sql, &ORDERS, "h").await;
    acknowledge(&*instance, &receive(&*instance, 10, 1000).await).await;
    common::eventually("an empty log", async || crate::count(&pool, "bus.ferrybus_log").await == 0)
        .await;
}

#[tokio::test]
async fn schema_2_still_opens_whole() {
    on_each_url(async |url| {
        let pool = connect(url).await;
        let (dialect, files) = match is_sqlite(&pool).await {
            true => ("sqlite", &[""][..]),
            false => ("postgres", &["/tables", "/log", "/claims", "/segments", "/upgrade"][..]),
        };
        let folder = format!("../adapters/sql/src/{dialect}");
        let schema_2 = files.iter().map(|file| format!("{folder}/schema-2{file}.sql"));
        let rows = format!("tests/fixtures/broker-{dialect}-2.sql");
        for path in [format!("{folder}/schema-1.sql")].into_iter().chain(schema_2).chain([rows]) {
            run(&pool, &std::fs::read_to_string(path).unwrap()).await;
        }
        let sql = adapter(url).await;
        let letters = Bus::new(sql.clone()).dead_letters("jobs", "workers").list().await.unwrap();
        assert_eq!(Vec::from_iter(letters.iter().map(|it| it.message().body())), [b"dead"]);
        for (topic, expected) in [
            (Topic::unordered("jobs"), &[("retried", 0, true), ("fresh", 0, false)][..]),
            (ORDERS, &[("held", 1, false), ("next", 1, false), ("last", 0, false)]),
        ] {
            let deliveries = receive(&*join(&sql, &topic, "workers").await, 10, 10_000).await;
            let seen =
                deliveries.iter().map(|it| (text(it), it.redeliveries, it.failure.is_some()));
            assert_eq!(Vec::from_iter(seen), expected);
            assert!(deliveries.iter().all(|it| it.message.headers().get("h") == Some(b"v")));
        }
    })
    .await;
}

#[tokio::test]
async fn with_provisioning_off_older_tables_are_named_and_left_alone() {
    on_each_url(async |url| {
        let pool = connect(url).await;
        load_schema_1(&pool).await;
        let error =
            ferrybus::connect(&super::with_option(url, "provision=false")).await.unwrap_err();
        assert!(error.to_string().contains("are at version 1, and must be upgraded"), "{error}");
        assert_eq!(crate::count(&pool, "ferrybus_messages").await, 5);
    })
    .await;
}
