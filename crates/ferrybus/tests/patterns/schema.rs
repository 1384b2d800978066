use std::future::pending;
use std::time::Duration;

use ferrybus::database::Schema;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::{
    Context, ErrorKind, Filter, HandlerError, Message, Topic, eventstore, idempotency, inbox,
    outbox, saga, schedule,
};
use futures_util::future::try_join_all;

use crate::account::{Account, Balances, balances, open};
use crate::common::{self, eventually};
use crate::{Background, connect, count, load_version_1, on_each, run};

const SCHEMAS: [Schema; 7] = [
    outbox::SCHEMA,
    inbox::SCHEMA,
    idempotency::SCHEMA,
    schedule::SCHEMA,
    saga::SCHEMA,
    eventstore::SCHEMA,
    eventstore::KEYS_SCHEMA,
];

#[tokio::test]
async fn migrations_can_race_and_a_newer_schema_is_refused() {
    on_each(async |pool| {
        try_join_all(SCHEMAS.iter().cycle().take(21).map(|schema| schema.migrate(&pool)))
            .await
            .unwrap();
        let versions =
            ["version = 1", "version = 2"].map(|test| format!("ferrybus_schema WHERE {test}"));
        assert_eq!([count(&pool, &versions[0]).await, count(&pool, &versions[1]).await], [1, 6]);
        run(&pool, "UPDATE ferrybus_schema SET version = 99").await;
        for schema in SCHEMAS {
            let error = schema.migrate(&pool).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Format && error.to_string().contains("version 99"),
                "{error}"
            );
        }
    })
    .await;
}

#[tokio::test]
async fn an_outbox_of_schema_1_still_opens_whole() {
    on_each(async |pool| {
        load_version_1(&pool, "outbox").await;
        let (outbox, bus) =
            (Outbox::open(pool).await.unwrap(), ferrybus::connect("memory://").await.unwrap());
        let check = async |message: Message, _: Context| {
            assert_eq!(
                (message.id(), message.key(), message.body()),
                (Some("1"), Some(&"k".into()), &b"job"[..])
            );
            Ok(())
        };
        let consumer = bus
            .consumer("g")
            .on_raw(&Topic::ordered("orders"), check)
            .max_messages(1)
            .start()
            .await
            .unwrap();
        outbox.relay(&bus).run_until(consumer.stopped()).await.unwrap();
        assert_eq!(bus.dead_letters("orders", "g").list().await.unwrap(), []);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn everything_works_in_a_database_that_publishes_all_its_tables() {
    let server = common::server("postgres");
    let name = format!("d{:08x}", fastrand::u32(..));
    run(&connect(&server).await, &format!("CREATE DATABASE {name}")).await;
    let url = format!("{server}?dbname={name}");
    let (pool, topic) = (connect(&url).await, Topic::ordered("orders"));
    run(&pool, "CREATE PUBLICATION everything FOR ALL TABLES").await;
    let bus = ferrybus::connect(&url).await.unwrap();
    try_join_all(SCHEMAS.iter().map(|schema| schema.migrate(&pool))).await.unwrap();
    let keyless = "pg_class WHERE relkind = 'r' AND relname LIKE 'ferrybus%'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)";
    assert_eq!(count(&pool, keyless).await, 0);

    bus.provision(&topic, "g").await.unwrap();
    let ((store, accounts), outbox) =
        (open(&pool).await, Outbox::open(pool.clone()).await.unwrap());
    let model = store.project(Balances::<1>::default()).await.unwrap();
    let _projecting = Background::new(model.clone().run_until(pending::<()>()));
    let mut tx = store.begin().await.unwrap();
    accounts.stream("a").within(&mut tx).execute(&5).await.unwrap();
    tx.publish_message(&topic, Message::default().with_key("a")).await.unwrap();
    tx.commit().await.unwrap();
    let is_sent = async || count(&pool, "ferrybus_outbox").await == 0;
    outbox.relay(&bus).run_until(eventually("the relay", is_sent)).await.unwrap();
    model.wait_for::<Account>("a", 1, Duration::from_secs(90)).await.unwrap();
    assert_eq!((balances(&pool).await, count(&pool, "ferrybus_log").await), (vec![5], 1));
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_role_that_could_use_schema_1_can_use_the_tables_that_an_upgrade_adds() {
    for (part, table, new_table, rights) in [
        ("outbox", "outbox_relay", "outbox_limits", ["SELECT", "UPDATE"]),
        ("inbox", "inbox", "inbox_horizons", ["INSERT", "UPDATE"]),
        ("idempotency", "idempotency", "idempotency_leases", ["UPDATE", "DELETE"]),
        ("saga", "sagas", "saga_events", ["INSERT", "DELETE"]),
        ("keys", "keys", "key_wrappers", ["INSERT", "DELETE"]),
    ] {
        let least = if part == "idempotency" { "UPDATE, DELETE" } else { "SELECT, INSERT, UPDATE" };
        for (means, expected) in [
            (format!("GRANT {least} ON ferrybus_{table}"), rights.map(|right| (right, 1))),
            (format!("ALTER TABLE ferrybus_{table} OWNER"), rights.map(|right| (right, 1))),
            (format!("GRANT SELECT ON ferrybus_{table}"), [("SELECT", 1), (rights[1], 0)]),
        ] {
            let url = common::postgres().await;
            let (pool, role) = (connect(&url).await, format!("r{:08x}", fastrand::u32(..)));
            run(&pool, "CREATE TABLE effects (what text)").await;
            load_version_1(&pool, part).await;
            run(&pool, &format!("CREATE ROLE {role}; {means} TO {role}")).await;
            let schema = SCHEMAS.iter().find(|schema| schema.name() == part).unwrap();
            schema.migrate(&pool).await.unwrap();
            for (right, holders) in expected {
                let has = format!(
                    "has_table_privilege('{role}', 'ferrybus_{new_table}', '{right}') AS has WHERE has"
                );
                assert_eq!(count(&pool, &has).await, holders, "{right} after {means}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_migration_waits_for_a_long_transaction_and_lets_others_pass_meanwhile() {
    let url = common::postgres().await;
    let pool = connect(&url).await;
    load_version_1(&pool, "outbox").await;
    let mut report = pool.begin().await.unwrap();
    ferrybus::sqlx::raw_sql("SELECT FROM ferrybus_outbox").execute(&mut *report).await.unwrap();
    let passing = async {
        let waiting = "pg_locks WHERE NOT granted AND relation = 'ferrybus_outbox'::regclass";
        eventually("the migration", async || count(&pool, waiting).await > 0).await;
        assert_eq!(count(&pool, "ferrybus_outbox").await, 1);
        report.commit().await.unwrap();
    };
    tokio::join!(outbox::SCHEMA.migrate(&pool), passing).0.unwrap();
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn an_archive_tells_apart_two_roles_with_schemas_of_their_own() {
    let server = common::server("postgres");
    let (admin, topic) = (connect(&server).await, Topic::unordered("t"));
    let (archive, mut queues) = (common::postgres().await, Vec::new());
    let archive = ferrybus::connect(&archive).await.unwrap();
    for _ in 0..2 {
        let role = format!("r{:08x}", fastrand::u32(..));
        let make =
            format!("CREATE ROLE {role} LOGIN PASSWORD 'x'; CREATE SCHEMA AUTHORIZATION {role}");
        run(&admin, &format!("{make}; ALTER ROLE {role} SET search_path = {role}")).await;
        let bus = ferrybus::connect(&format!("{server}?user={role}&password=x")).await.unwrap();
        let refuse = async |_: Message, _: Context| Err(HandlerError::permanent("as planned"));
        let consumer =
            bus.consumer("g").on_raw(&topic, refuse).max_messages(1).start().await.unwrap();
        bus.publish_message(&topic, Message::new(role.clone())).await.unwrap();
        consumer.stopped().await;
        bus.dead_letters("t", "g").archive(&Filter::all(), &archive).await.unwrap();
        queues.push(bus.dead_letters("t", "g").in_archive(&archive));
    }
    for queue in queues {
        assert_eq!(queue.replay(&Filter::all()).await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_row_that_schema_1_has_scheduled_says_when_it_is_due() {
    on_each(async |pool| {
        load_version_1(&pool, "outbox").await;
        run(&pool, "UPDATE ferrybus_outbox SET state = 1, publish_at = 4102444800123, due_at = 4102444800123").await;
        outbox::SCHEMA.migrate(&pool).await.unwrap();
        let headers = ferrybus::sqlx::query_scalar::<_, Vec<u8>>("SELECT headers FROM ferrybus_outbox");
        let headers = ferrybus::Headers::from_packed(headers.fetch_one(&pool).await.unwrap()).unwrap();
        assert_eq!(["ce_id", "ce_publishtime"].map(|name| headers.get_str(name)), [Some("1"), Some("2100-01-01T00:00:00.123Z")]);
    })
    .await;
}
