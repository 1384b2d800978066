//! Three schedulers are killed at random points. No relay runs, so the outbox keeps every firing.

use std::time::Duration;

use ferrybus::schedule::{Cron, Schedules};
use ferrybus::sqlx::{self, PgPool};
use ferrybus::{BoxError, Message, Topic};
use tokio::time::sleep;

use crate::Run;
use crate::common::{self, eventually};

const KEYS: i64 = 10;
const KILLS: usize = 45;
/// It widens the gap between a firing and its commit.
const DAWDLE: &str = "
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM pg_sleep(random() * 0.02); RETURN NULL; END $$;
    CREATE TRIGGER dawdle AFTER INSERT ON ferrybus_outbox FOR EACH ROW EXECUTE FUNCTION dawdle();";

/// As a service does, it declares its schedules at each start.
async fn declare(pool: PgPool) -> Result<Schedules<sqlx::Postgres>, BoxError> {
    let (schedules, topic) = (Schedules::open(pool).await?, Topic::ordered("ticks"));
    for key in (0..KEYS).map(|number| format!("tick-{number}")) {
        let (cron, tick) =
            (Cron::new("* * * * * *", "UTC")?, Message::default().with_key(key.clone()));
        schedules.schedule_message(&key, cron, &topic, tick).await?;
    }
    Ok(schedules)
}

pub async fn play(pool: PgPool) -> Result<(), BoxError> {
    let scheduler = declare(pool).await?.scheduler(&ferrybus::connect("memory://").await?);
    Ok(scheduler.run_until(std::future::pending::<()>()).await?)
}

pub async fn test() -> Result<(), BoxError> {
    let database = common::postgres().await;
    let run = Run { pool: PgPool::connect(&database).await?, urls: [database, String::new()] };
    declare(run.pool.clone()).await?;
    sqlx::raw_sql(DAWDLE).execute(&run.pool).await?;
    // With runs to catch up on, the first kills all hit work. The later ones meet runs that are on time.
    sqlx::raw_sql("UPDATE ferrybus_schedules SET due_at = due_at - 60000, check_at = 0; CREATE TABLE firsts AS SELECT name, due_at FROM ferrybus_schedules")
        .execute(&run.pool)
        .await?;
    let mut children = Vec::from_iter((0..3).map(|_| run.start("scheduler")));
    for kill in 0..KILLS {
        sleep(Duration::from_millis(fastrand::u64(100..500))).await;
        let victim = &mut children[kill % 3];
        assert!(victim.try_wait()?.is_none(), "a scheduler ended by itself");
        victim.kill().await?;
        *victim = run.start("scheduler");
    }
    let now = run.number("SELECT CAST(extract(epoch FROM now()) * 1000 AS bigint)").await;
    let next = "SELECT min(due_at) FROM ferrybus_schedules";
    eventually("every run so far", async || run.number(next).await > now).await;
    // One statement sees the schedules and the outbox at the same moment.
    let counts = "WITH due AS (
            SELECT name, generate_series(firsts.due_at, next.due_at - 1000, 1000) AS time
            FROM firsts JOIN ferrybus_schedules AS next USING (name)
        ), fired AS (
            SELECT convert_from(key, 'UTF8') AS name, publish_at / 1000 * 1000 AS time, count(*) AS times
            FROM ferrybus_outbox GROUP BY 1, 2
        )
        SELECT count(*), count(*) FILTER (WHERE times = 1 AND due.name IS NOT NULL)
        FROM due FULL JOIN fired USING (name, time)";
    let (runs, right): (i64, i64) = sqlx::query_as(counts).fetch_one(&run.pool).await?;
    assert!(runs == right && runs > 60 * KEYS, "{right} of {runs} due times fired once");
    println!("{runs} due times each fired once, through {KILLS} kills");
    Ok(())
}
