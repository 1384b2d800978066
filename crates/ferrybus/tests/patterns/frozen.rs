//! A process that stops without closing its sockets. Each test starts itself again to be that process.
#![cfg(unix)]

use std::future::pending;
use std::time::Duration;

use ferrybus::eventstore::{Aggregate, Projection, StoredEvent, Tables};
use ferrybus::inbox::Inbox;
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{BoxError, Context, HandlerResult, Message, Topic};
use tokio::process::{Child, Command};

use crate::account::{Account, open};
use crate::common::eventually;
use crate::{Background, Tx, connect, count, effect, effects, postgres_urls, run};

const JOBS: Topic = Topic::unordered("jobs");
const VARIABLE: &str = "FERRYBUS_FREEZE_ON";

fn url_to_freeze_on() -> Option<String> {
    std::env::var(VARIABLE).ok()
}

fn freeze_if_asked() {
    if url_to_freeze_on().is_some() {
        let stop = ["-STOP".to_owned(), std::process::id().to_string()];
        std::process::Command::new("kill").args(stop).status().expect("a signal");
        // Another thread takes the signal, so this one could otherwise commit before it stops.
        loop {
            std::thread::park();
        }
    }
}

/// Returns once the process has stopped. Dropping it kills the process.
async fn frozen_in(test: &str, url: &str) -> Child {
    let mut command = Command::new(std::env::current_exe().expect("a path"));
    command.args(["--ignored", "--exact", &format!("frozen::{test}")]).env(VARIABLE, url);
    let child =
        command.stdout(std::process::Stdio::null()).kill_on_drop(true).spawn().expect("it starts");
    let id = child.id().expect("an id").to_string();
    eventually("the process to freeze", async || {
        let state = Command::new("ps").args(["-o", "stat=", "-p", &id]).output().await;
        state.expect("a state").stdout.trim_ascii().starts_with(b"T")
    })
    .await;
    child
}

/// They all want one lock. If each held it in turn for its timeout, the test would give up.
const FROZEN_HANDLERS: i64 = 14;

async fn work(_: Message, tx: &mut Tx, cx: Context<AnyPool>) -> HandlerResult {
    sqlx::raw_sql("LOCK turns").execute(&mut **tx).await?;
    effect(tx, if url_to_freeze_on().is_some() { "frozen" } else { "successor" }).await?;
    let waiting = "pg_locks WHERE NOT granted AND relation = 'turns'::regclass";
    while url_to_freeze_on().is_some() && count(cx.state(), waiting).await < FROZEN_HANDLERS - 1 {}
    freeze_if_asked();
    Ok(())
}

async fn handle(url: &str, messages: i64, handler_timeout: Duration) {
    let pool = connect(&format!("{url}&max_connections=20")).await;
    let inbox = Inbox::open(pool.clone()).await.expect("an inbox");
    let bus = ferrybus::connect("memory://").await.expect("a bus");
    let consumer = bus.consumer("g").state(pool.clone()).handler_timeout(handler_timeout);
    let _running = consumer.on_raw(&JOBS, inbox.handler(work)).start().await.expect("a consumer");
    for id in 0..messages {
        bus.publish_message(&JOBS, Message::new("job").with_id(&id.to_string()))
            .await
            .expect("a publish");
    }
    eventually("the effect", async || count(&pool, "effects").await > 0).await;
}

#[tokio::test]
#[ignore = "needs postgres, pgbouncer"]
async fn an_inbox_moves_on_after_the_timeout_of_frozen_handlers() {
    if let Some(url) = url_to_freeze_on() {
        return handle(&url, FROZEN_HANDLERS, Duration::from_secs(8)).await;
    }
    futures_util::future::join_all(postgres_urls().await.iter().map(async |url| {
        let pool = connect(url).await;
        run(&pool, "CREATE TABLE effects (what text); CREATE TABLE turns ()").await;
        let _frozen =
            frozen_in("an_inbox_moves_on_after_the_timeout_of_frozen_handlers", url).await;
        handle(url, 1, Duration::from_secs(300)).await;
        assert_eq!(effects(&pool).await, ["successor"]);
    }))
    .await;
}

/// Notes how long PostgreSQL would wait for it.
struct Limits;

impl Projection<Any> for Limits {
    const NAME: &'static str = "limits";
    const AGGREGATES: &'static [&'static str] = &[Account::NAME];
    const TABLES: &'static [&'static str] = &["limits"];
    const CREATE: &'static str = "CREATE TABLE {limits} (idle interval)";

    async fn apply(&self, _: &StoredEvent, tables: &mut Tables<'_, Any>) -> Result<(), BoxError> {
        let note = "INSERT INTO {limits} SELECT CAST(current_setting('idle_in_transaction_session_timeout') AS interval)";
        tables.query(note).execute(tables.connection()).await?;
        freeze_if_asked();
        Ok(())
    }
}

async fn project_one(pool: &AnyPool) {
    let model = open(pool).await.0.project(Limits).await.expect("a projection");
    let _running = Background::new(model.clone().run_until(pending::<()>()));
    model.wait_for::<Account>("a", 1, Duration::from_secs(90)).await.expect("the event");
}

#[tokio::test]
#[ignore = "needs postgres, pgbouncer"]
async fn a_projection_moves_on_from_a_frozen_process() {
    if let Some(url) = url_to_freeze_on() {
        return project_one(&connect(&url).await).await;
    }
    futures_util::future::join_all(postgres_urls().await.iter().map(async |url| {
        let pool = connect(url).await;
        open(&pool).await.1.stream("a").execute(&1).await.unwrap();
        let _frozen = frozen_in("a_projection_moves_on_from_a_frozen_process", url).await;
        project_one(&pool).await;
        let within_30_s =
            sqlx::query_scalar::<_, bool>("SELECT idle BETWEEN '1 s' AND '28 s' FROM limits");
        assert_eq!(within_30_s.fetch_all(&pool).await.unwrap(), [true]);
    }))
    .await;
}

/// Each event takes a while, and runs no statement.
struct Unhurried;

impl Projection<Any> for Unhurried {
    const NAME: &'static str = "unhurried";
    const AGGREGATES: &'static [&'static str] = &[Account::NAME];
    const TABLES: &'static [&'static str] = &["unhurried"];
    const CREATE: &'static str = "CREATE TABLE {unhurried} (nothing text)";
    const TIMEOUT: Duration = Duration::from_secs(1);

    async fn apply(&self, event: &StoredEvent, _: &mut Tables<'_, Any>) -> Result<(), BoxError> {
        tokio::time::sleep(Duration::from_millis(if event.version > 40 { 3_600_000 } else { 200 }))
            .await;
        Ok(())
    }
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_slow_batch_is_not_taken_for_a_frozen_one_and_a_hung_event_is_reported() {
    let url = crate::common::postgres().await;
    let (store, accounts) = open(&connect(&url).await).await;
    accounts.stream("a").append(0, &crate::account::moves(1..=40)).await.unwrap();
    let model = store.project(Unhurried).await.unwrap();
    let _running = Background::new(model.clone().run_until(pending::<()>()));
    model.wait_for::<Account>("a", 40, Duration::from_secs(90)).await.unwrap();
    accounts.stream("a").execute(&1).await.unwrap();
    let error = async || model.progress().await.unwrap().error.unwrap_or_default();
    eventually("the timeout", async || error().await.contains("TIMEOUT")).await;
}
