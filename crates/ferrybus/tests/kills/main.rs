//! Kills writers, relays and a consumer at random points, on PostgreSQL with Kafka and with RabbitMQ,
//! and through PgBouncer, which is then the way to the broker too. It starts itself again for each of those roles.

#[path = "../common/mod.rs"]
mod common;
mod schedules;

use std::collections::HashMap;
use std::process::ExitCode;
use std::process::Stdio;
use std::time::Duration;

use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::{self, PgPool, Postgres, Transaction};
use ferrybus::{BoxError, Context, HandlerResult, IntegrationEvent, Topic};
use libtest_mimic::{Arguments, Completion, Trial};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::common::eventually;

const ORDERS: Topic = Topic::ordered("orders");
const ACCOUNTS: i64 = 20;
const TABLES: &str = "
    CREATE TABLE accounts AS SELECT id::bigint, 0::bigint AS orders FROM generate_series(0, 19) AS id;
    CREATE TABLE orders (id bigint, account bigint, number bigint);
    CREATE TABLE charges (id bigint, account bigint, number bigint, turn bigserial);";

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", topic = ORDERS, key = account)]
struct Order {
    id: i64,
    account: i64,
    number: i64,
}

/// Widens the gaps that a kill can fall into.
async fn dawdle() {
    sleep(Duration::from_millis(fastrand::u64(..8))).await;
}

async fn write(pool: PgPool) -> Result<(), BoxError> {
    loop {
        let (mut tx, id, account) =
            (pool.begin().await?, fastrand::i64(..), fastrand::i64(0..ACCOUNTS));
        let next = sqlx::query_scalar(
            "UPDATE accounts SET orders = orders + 1 WHERE id = $1 RETURNING orders",
        );
        let number = next.bind(account).fetch_one(&mut *tx).await?;
        sqlx::query("INSERT INTO orders VALUES ($1, $2, $3)")
            .bind(id)
            .bind(account)
            .bind(number)
            .execute(&mut *tx)
            .await?;
        tx.publish(&Order { id, account, number }).await?;
        dawdle().await;
        if fastrand::u8(..5) == 0 {
            tx.rollback().await?
        } else {
            tx.commit().await?
        }
        dawdle().await;
    }
}

async fn charge(
    order: Order,
    tx: &mut Transaction<'static, Postgres>,
    _: Context,
) -> HandlerResult {
    let insert =
        sqlx::query("INSERT INTO charges VALUES ($1, $2, $3)").bind(order.id).bind(order.account);
    insert.bind(order.number).execute(&mut **tx).await?;
    dawdle().await;
    Ok(())
}

async fn play(role: &str, database: &str, broker: &str) -> Result<(), BoxError> {
    let (pool, never) =
        (ferrybus::database::connect_postgres(database).await?, std::future::pending::<()>());
    match role {
        "writer" => write(pool).await,
        "scheduler" => schedules::play(pool).await,
        "relay" => {
            let relay = Outbox::open(pool).await?.relay(&ferrybus::connect(broker).await?);
            Ok(relay.lease(Duration::from_millis(600)).run_until(never).await?)
        }
        _ => {
            let (bus, inbox) = (ferrybus::connect(broker).await?, Inbox::open(pool).await?);
            Ok(bus.consumer("payment").on(inbox.handler(charge)).run_until(never).await?)
        }
    }
}

struct Run {
    pool: PgPool,
    urls: [String; 2],
}

impl Run {
    fn start(&self, role: &str) -> Child {
        let mut command = Command::new(std::env::current_exe().expect("a path"));
        command
            .env("FERRYBUS_ROLE", role)
            .args(&self.urls)
            .stdin(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("it starts")
    }

    async fn number(&self, sql: &'static str) -> i64 {
        sqlx::query_scalar(sql).fetch_one(&self.pool).await.expect("a number")
    }

    /// Keeps two running, unless it is the consumer. A kill comes once `progress` has risen, so that it hits work.
    async fn harass(&self, role: &str, kills: usize, progress: &'static str) -> Vec<Child> {
        let mut children =
            Vec::from_iter((0..if role == "consumer" { 1 } else { 2 }).map(|_| self.start(role)));
        for kill in 0..kills {
            let before = self.number(progress).await;
            eventually(role, async || self.number(progress).await > before).await;
            sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            let victim = kill % children.len();
            assert!(
                children[victim].try_wait().expect("a status").is_none(),
                "the {role} ended by itself"
            );
            children[victim].kill().await.expect("a kill");
            children[victim] = self.start(role);
        }
        children
    }
}

async fn test(scheme: &str, options: &str) -> Result<(), BoxError> {
    let (database, broker) = match scheme {
        "pgbouncer" => (common::pgbouncer().await, common::brokers::url_of(scheme)),
        _ => (common::postgres().await, common::server(scheme)),
    };
    let (pool, broker) = (
        PgPool::connect(&database).await?,
        format!("{broker}?namespace=k{:08x}{options}", fastrand::u32(..)),
    );
    sqlx::raw_sql(TABLES).execute(&pool).await?;
    let (outbox, bus) = (Outbox::open(pool.clone()).await?, ferrybus::connect(&broker).await?);
    bus.provision(&ORDERS, "payment").await?;
    let run = Run { pool, urls: [database, broker] };
    let (orders, charges) = ("SELECT count(*) FROM orders", "SELECT count(*) FROM charges");
    let relayed = "SELECT (SELECT count(*) FROM orders) - count(*) FROM ferrybus_outbox";
    let (mut writer, _relays, _consumer) = tokio::join!(
        // One is enough to feed the rest of the kills.
        async { run.harass("writer", 25, orders).await.remove(0) },
        run.harass("relay", 25, relayed),
        run.harass("consumer", 10, charges)
    );
    writer.kill().await?;
    let dead_letters = bus.dead_letters("orders", "payment");
    assert_eq!(dead_letters.list().await?, [], "on {scheme}");
    let is_drained = async || {
        outbox.status().await.is_ok_and(|status| status.backlog == 0)
            && run.number(charges).await >= run.number(orders).await
    };
    eventually("every charge", is_drained).await;
    // Anything unwanted comes before a last order of each account.
    let mut tx = run.pool.begin().await?;
    for account in 0..ACCOUNTS {
        tx.publish(&Order { id: 0, account, number: 0 }).await?;
    }
    tx.commit().await?;
    eventually("the last orders", async || {
        run.number("SELECT count(*) FROM charges WHERE id = 0").await >= ACCOUNTS
    })
    .await;

    let mut lists = Vec::new();
    for sql in [
        "SELECT account, id FROM orders ORDER BY number",
        "SELECT account, id FROM charges WHERE id <> 0 ORDER BY turn",
    ] {
        let mut by_account = HashMap::<i64, Vec<i64>>::new();
        for (account, id) in sqlx::query_as(sql).fetch_all(&run.pool).await? {
            by_account.entry(account).or_default().push(id);
        }
        lists.push(by_account);
    }
    assert!(
        lists[0] == lists[1],
        "on {scheme}, the charges are not the committed orders in their order"
    );
    assert_eq!(dead_letters.list().await?, [], "on {scheme}");
    println!(
        "{scheme}: {} orders were each charged once and in order, through 62 kills",
        run.number(orders).await
    );
    Ok(())
}

fn trial(server: &'static str, scheme: &'static str, options: &'static str) -> Trial {
    Trial::ignorable_test(
        format!("each_order_is_charged_once_through_kills_on_{server}"),
        move || {
            let has_both =
                |it| common::find_server(it).and(common::find_server("postgres")).is_some();
            if !(has_both(scheme) || server == "pgbouncer" && common::has_pgbouncer()) {
                return Ok(Completion::ignored_with(format!("needs postgres, {server}")));
            }
            Runtime::new()?.block_on(test(scheme, options))?;
            Ok(Completion::Completed)
        },
    )
}

fn schedules_trial() -> Trial {
    Trial::ignorable_test("a_recurring_message_fires_once_for_each_due_time_through_kills", || {
        if common::find_server("postgres").is_none() {
            return Ok(Completion::ignored_with("needs postgres"));
        }
        Runtime::new()?.block_on(schedules::test())?;
        Ok(Completion::Completed)
    })
}

fn main() -> Result<ExitCode, BoxError> {
    if let (Ok(role), [_, database, broker]) =
        (std::env::var("FERRYBUS_ROLE"), &Vec::from_iter(std::env::args())[..])
    {
        // Standard input ends with the parent.
        std::thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
        return Runtime::new()?.block_on(play(&role, database, broker)).map(|()| ExitCode::SUCCESS);
    }
    let trials = vec![
        trial("kafka", "kafka", "&session_timeout=6s"),
        trial("rabbitmq", "amqp", ""),
        trial("pgbouncer", "pgbouncer", "&lease=2s"),
        schedules_trial(),
    ];
    let arguments = Arguments { test_threads: Some(trials.len()), ..Arguments::from_args() };
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}
