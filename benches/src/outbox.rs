//! The relay, beside the loops that tutorials show. All read the same table, and publish through the same bus.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::{Bus, Headers, IntegrationEvent, Message};
use futures_util::future::try_join_all;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, PgPool, query, query_as, query_scalar, raw_sql};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::job::{Job, KEYS, Step};
use crate::tally::{Mark, Measured};
use crate::{Scenario, Subject};

const POLL: Duration = Duration::from_millis(100);
/// No multiple of it is the poller's period.
const COMMIT_GAP: Duration = Duration::from_millis(19);

/// Id, key, headers and payload.
type Row = (i64, Vec<u8>, Vec<u8>, Vec<u8>);

/// Reads up to `most` rows, sends them, waits, and marks them. Returns how many there were.
async fn send_rows(pool: &PgPool, bus: &Bus, most: i64) -> Result<usize> {
    let oldest = query_as(
        "SELECT id, key, headers, payload FROM ferrybus_outbox WHERE state = 0 ORDER BY id LIMIT $1",
    );
    let rows: Vec<Row> = oldest.bind(most).fetch_all(pool).await?;
    let (mut ids, mut sends) = (Vec::new(), Vec::new());
    for (id, key, headers, payload) in rows {
        let message = Message::from_parts(
            Some(key.into()),
            Headers::from_packed(headers)?,
            Some(payload.into()),
        );
        ids.push(id);
        sends.push(bus.publish_message(Step::TOPIC, message));
    }
    try_join_all(sends).await?;
    query("DELETE FROM ferrybus_outbox WHERE id = ANY ($1)").bind(&ids).execute(pool).await?;
    Ok(ids.len())
}

/// Runs the subject's relay until `work` ends.
async fn relaying<T>(
    pool: &PgPool,
    bus: &Bus,
    subject: Subject,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let relay = async {
        let mut ticks = interval(POLL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            match subject {
                Subject::Naive => _ = send_rows(pool, bus, 1).await?,
                Subject::Poller => {
                    ticks.tick().await;
                    send_rows(pool, bus, 1000).await?;
                }
                _ => {
                    Outbox::open(pool.clone())
                        .await?
                        .relay(bus)
                        .run_until(std::future::pending::<()>())
                        .await?
                }
            }
        }
    };
    tokio::select! {
        failure = relay => failure,
        result = work => result,
    }
}

async fn sent(pool: &PgPool, id: u64, gap: Duration) -> Result<()> {
    let is_there = || {
        query_scalar("SELECT EXISTS (SELECT FROM ferrybus_outbox WHERE id = $1)").bind(id as i64)
    };
    while is_there().fetch_one(pool).await? {
        sleep(gap).await;
    }
    Ok(())
}

async fn commit(pool: &PgPool, job: &Job, numbers: std::ops::Range<u64>) -> Result<()> {
    let (mut tx, mut step) = (pool.begin().await?, Step { key: 0, reading: job.reading() });
    for number in numbers {
        (step.key, step.reading.number) = (number % KEYS, number);
        tx.publish(&step).await?;
    }
    Ok(tx.commit().await?)
}

/// The first rows are added as an application would, and the rest are copies of those.
async fn drain(pool: &PgPool, bus: &Bus, job: &Job) -> Result<Measured> {
    commit(pool, job, 0..job.total().min(KEYS)).await?;
    let columns = "state, publish_at, lane, size, partitions, retention_ms, allows_no_group, topic, key, headers, payload";
    let copy = format!("INSERT INTO ferrybus_outbox ({columns}) SELECT {columns} FROM generate_series($1, $2 - 1) AS number
        JOIN ferrybus_outbox ON id = number % $1 + 1 ORDER BY number");
    query(AssertSqlSafe(copy)).bind(KEYS as i64).bind(job.total() as i64).execute(pool).await?;
    let timing = async {
        sent(pool, job.warm_up(), Duration::from_millis(2)).await?;
        // A round may have gone past the warm-up.
        let left: i64 = query_scalar("SELECT $1 + 1 - min(id) FROM ferrybus_outbox")
            .bind(job.total() as i64)
            .fetch_one(pool)
            .await
            .context("too few rows to time")?;
        let start = Mark::now();
        sent(pool, job.total(), Duration::from_millis(10)).await?;
        Ok(start.until(&Mark::now(), left as u64))
    };
    relaying(pool, bus, job.subject, timing).await
}

/// A row counts as published once it is seen to be gone, which is a little later.
async fn latency(pool: &PgPool, bus: &Bus, job: &Job) -> Result<Measured> {
    let offering = async {
        let start = Mark::now();
        let one = async |number: u64| {
            sleep(COMMIT_GAP * number as u32).await;
            let mut tx = pool.begin().await?;
            tx.publish(&Step { key: number, reading: job.reading() }).await?;
            let id: i64 = query_scalar("SELECT lastval()").fetch_one(&mut *tx).await?;
            tx.commit().await?;
            let committed = Instant::now();
            sent(pool, id as u64, Duration::from_millis(1)).await.map(|()| committed.elapsed())
        };
        commit(pool, job, 0..job.warm_up()).await?;
        sent(pool, job.warm_up(), POLL).await?;
        let mut latencies = try_join_all((0..job.messages).map(one)).await?;
        Ok(start.until(&Mark::now(), job.messages).with_latencies(&mut latencies))
    };
    relaying(pool, bus, job.subject, offering).await
}

pub async fn measure(bus: Bus, job: &Job) -> Result<Measured> {
    let options: PgConnectOptions = job.database.as_ref().context("no database")?.parse()?;
    let pool = PgPoolOptions::new()
        .connect_with(options.options([("search_path", &job.namespace)]))
        .await?;
    raw_sql(AssertSqlSafe(format!("CREATE SCHEMA {}", job.namespace))).execute(&pool).await?;
    let outbox = Outbox::open(pool.clone()).await?;
    let measured = match job.scenario {
        Scenario::OutboxRelay => drain(&pool, &bus, job).await?,
        _ => latency(&pool, &bus, job).await?,
    };
    ensure!(outbox.status().await?.backlog == 0, "some rows were not sent");
    raw_sql(AssertSqlSafe(format!("DROP SCHEMA {} CASCADE", job.namespace))).execute(&pool).await?;
    Ok(measured)
}
