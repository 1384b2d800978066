//! What only PostgreSQL can get wrong, checked with its own client.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{ErrorKind, Filter, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS, Target};
use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

crate::native_cases!(
    twelve_instances_never_share_a_key,
    a_role_that_may_only_use_the_tables_can_work,
    a_message_that_commits_late_is_not_skipped,
    a_group_is_deleted_despite_a_deadlock,
    schema_1_still_opens_whole_and_a_newer_one_is_refused,
    a_wrong_password_is_named_and_not_shown,
);

/// Those that need no startup option, which PgBouncer would refuse.
pub fn add_pooler_cases(target: Target) -> Target {
    target
        .case("twelve_instances_never_share_a_key", twelve_instances_never_share_a_key)
        .case(
            "a_role_that_may_only_use_the_tables_can_work",
            a_role_that_may_only_use_the_tables_can_work,
        )
        .case(
            "a_message_that_commits_late_is_not_skipped",
            a_message_that_commits_late_is_not_skipped,
        )
        .case("a_wrong_password_is_named_and_not_shown", a_wrong_password_is_named_and_not_shown)
}

async fn run(t: &Fixture, sql: &str) -> Result<PgConnection> {
    let mut connection =
        PgConnection::connect(&BrokerUrl::parse(&t.url(""))?.without_options()?).await?;
    sqlx::raw_sql(AssertSqlSafe(sql.replace("NAME", t.namespace())))
        .execute(&mut connection)
        .await?;
    Ok(connection)
}

fn as_user(t: &Fixture, login: &str, options: &str) -> String {
    format!("postgres://{login}@{}", t.url(options).rsplit('@').next().unwrap_or_default())
}

/// A default of `serializable` would hide one instance's claim from the next.
async fn twelve_instances_never_share_a_key(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, "workers").await?);
    let messages = Vec::from_iter(
        (0..3000).map(|n| Message::new(format!("{}", n / 100)).with_key(format!("{}", n % 100))),
    );
    t.publish(&ORDERS, &messages).await?;
    let (probe, busy) = (t.probe(), Arc::new(Mutex::new(HashSet::new())));
    let role = "CREATE ROLE NAME SUPERUSER LOGIN PASSWORD 'x';
        ALTER ROLE NAME SET default_transaction_isolation = serializable";
    run(&t, role).await?;
    let url = as_user(&t, &format!("{}:x", t.namespace()), "max_connections=3");
    let instance = async |_| {
        let bus = ferrybus::connect(&url).await?;
        let (probe, busy) = (probe.clone(), busy.clone());
        let handler = move |message: Message, cx| {
            let (probe, busy) = (probe.clone(), busy.clone());
            async move {
                let alone = busy.lock().is_ok_and(|mut busy| busy.insert(message.key().cloned()));
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                (0..if alone { 1 } else { 2 }).for_each(|_| probe.note(&cx));
                busy.lock()
                    .map(|mut busy| _ = busy.remove(&message.key().cloned()))
                    .map_err(|_| "poisoned".into())
            }
        };
        anyhow::Ok(bus.consumer("workers").prefetch(8).on_raw(&ORDERS, handler).start().await?)
    };
    let instances = try_join_all((0..12).map(instance)).await?;
    probe.count(messages.len()).await?;
    try_join_all(instances.into_iter().map(|instance| t.finish(instance))).await?;
    let mut next = HashMap::<_, usize>::new();
    for call in probe.seen() {
        let expected = next.entry(call.message.key().cloned()).or_default();
        ensure!(call.text == expected.to_string(), "{} came in place of {expected}", call.text);
        *expected += 1;
    }
    Ok(())
}

async fn a_role_that_may_only_use_the_tables_can_work(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    let grants = "CREATE ROLE NAME LOGIN PASSWORD 'x';
        GRANT SELECT ON ferrybus_schema, ferrybus_topics, ferrybus_queues TO NAME;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ferrybus_instances, ferrybus_log, ferrybus_cursors, ferrybus_pending,
            ferrybus_segments, ferrybus_dead_letters, ferrybus_group_records TO NAME";
    run(&t, grants).await?;
    let (bus, probe) = (
        ferrybus::connect(&as_user(&t, &format!("{}:x", t.namespace()), "provision=false")).await?,
        t.probe(),
    );
    let consumer = bus.consumer("workers").retry(ferrybus::RetryPolicy::new().attempts(2));
    let running = consumer.on_raw(&JOBS, probe.deciding(|_| Err("no".into()))).start().await?;
    bus.publish_message(&JOBS, Message::new("job")).await?;
    t.dead_letters(&JOBS, "workers", 1).await?;
    running.stop().await?;
    ensure!(bus.retire_type(&JOBS, "workers", "*").await?);
    ensure!(bus.dead_letters("jobs", "workers").replay(&Filter::all()).await? == 1);
    ensure!(
        bus.provision(&JOBS, "other").await.is_err_and(|error| error.kind() == ErrorKind::Denied)
    );
    run(&t, "DROP OWNED BY NAME; DROP ROLE NAME").await.map(drop)
}

async fn a_message_that_commits_late_is_not_skipped(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&ORDERS, "workers").await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    let late = r"'{0, 17}', '{1}', '\x00000001 61 00000000 00000004'::bytea || 'late'";
    let late = format!("BEGIN; SELECT ferrybus_append('NAME--orders', NULL, {late})");
    let mut slow = run(&t, &late).await?;
    t.publish(&ORDERS, &[Message::new("early").with_key("b")]).await?;
    probe.text("early").await?;
    sqlx::raw_sql("COMMIT").execute(&mut slow).await?;
    probe.text("late").await.map(drop)
}

/// A consumer that is still acknowledging can meet the deletion like this. The third connection
/// makes the deletion wait last, so that it is the one that PostgreSQL ends.
async fn a_group_is_deleted_despite_a_deadlock(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    let queue = format!("FROM ferrybus_queues WHERE topic = '{}--jobs'", t.namespace());
    let claim = "INSERT INTO ferrybus_pending (queue, owner, rank, done, positions, sizes)
        SELECT id, -1, 0, '0', '{0}', '{0}'";
    run(&t, &format!("{claim} {queue}")).await?;
    let lock =
        |table| format!("BEGIN; SELECT FROM {table} WHERE queue = (SELECT id {queue}) FOR UPDATE");
    let mut third = run(&t, &lock("ferrybus_cursors")).await?;
    let mut rival =
        run(&t, &format!("SET deadlock_timeout = '1h'; {}", lock("ferrybus_pending"))).await?;
    let (third_pid, rival_pid) = (pid(&mut third).await?, pid(&mut rival).await?);

    let deleting = async { Ok(t.bus().delete_group(&JOBS, "workers").await?) };
    let contending = async {
        until_blocked(&t, &format!("{third_pid} = ANY (pg_blocking_pids(pid))")).await?;
        let sql = AssertSqlSafe(format!("SELECT {queue} FOR UPDATE; COMMIT"));
        Ok(sqlx::raw_sql(sql).execute(&mut rival).await?)
    };
    let releasing = async {
        until_blocked(&t, &format!("pid = {rival_pid}")).await?;
        anyhow::Ok(third.close().await?)
    };
    tokio::try_join!(deleting, contending, releasing)?;
    ensure!(
        !t.bus().provision_plan(&JOBS, "workers").await?.is_empty(),
        "the group is still there"
    );
    Ok(())
}

async fn pid(connection: &mut PgConnection) -> Result<i32> {
    Ok(sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(connection).await?)
}

/// Waits until a connection that meets the condition waits for a lock.
async fn until_blocked(t: &Fixture, condition: &str) -> Result<()> {
    let mut watcher = run(t, "").await?;
    let sql = format!("SELECT 1 FROM pg_locks WHERE NOT granted AND {condition}");
    while sqlx::query(AssertSqlSafe(sql.clone())).fetch_optional(&mut watcher).await?.is_none() {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    Ok(())
}

async fn schema_1_still_opens_whole_and_a_newer_one_is_refused(t: Fixture) -> Result<()> {
    let schema = include_str!("../../../crates/adapters/sql/src/postgres/schema-1.sql");
    let rows = include_str!("../fixtures/postgres-1.sql");
    run(&t, &format!("CREATE SCHEMA NAME; SET search_path = NAME; {schema} {rows}")).await?;
    let url = format!(
        "{}?options=-c search_path={}",
        BrokerUrl::parse(&t.url(""))?.without_options()?,
        t.namespace()
    );
    let (bus, probe) = (ferrybus::connect(&url).await?, t.probe());
    let letters = bus.dead_letters("mail", "sender").list().await?;
    ensure!(
        letters.len() == 1
            && letters[0].message().body() == b"dead"
            && letters[0].failure().reason() == "no"
    );
    let archived = bus.dead_letters("orders", "payment").in_archive(&bus);
    ensure!(
        archived
            .select(&Filter::all().key(vec![0xff]).event_type("order.placed"))
            .await?
            .summary()
            .count()
            == 1
    );
    bus.consumer("sender")
        .on_raw(&Topic::unordered("mail"), probe.accepting())
        .run_until(probe.count(2))
        .await?;
    ensure!(probe.text("retried").await?.attempt == 2);
    ensure!(
        probe.text("fresh").await?.message
            == Message::new("fresh").with_key("k").with_header("a", "b")
    );
    run(&t, "UPDATE NAME.ferrybus_schema SET version = 999").await?;
    ensure!(ferrybus::connect(&url).await.is_err_and(|error| error.kind() == ErrorKind::Format));
    run(&t, "DROP SCHEMA NAME CASCADE").await.map(drop)
}

async fn a_wrong_password_is_named_and_not_shown(t: Fixture) -> Result<()> {
    for (login, kind) in
        [("postgres:hunter2", ErrorKind::Denied), ("postgres:1/hunter2", ErrorKind::Config)]
    {
        let error =
            ferrybus::connect(&as_user(&t, login, "")).await.err().context("it was accepted")?;
        ensure!(error.kind() == kind && !format!("{error:?}").contains("hunter2"), "{error:?}");
    }
    Ok(())
}
