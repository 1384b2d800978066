//! What the log keeps, and what it frees.

use std::ops::Range;

use ferrybus::adapter::{Adapter, BlockedKey, Delivery, Subscription};
use ferrybus::sqlx::{self, AnyPool};
use ferrybus::{Bus, Message, Sql, Topic};

use super::{acknowledge, adapter, join, on_each_url, own_database, receive, text};
use crate::common::eventually;
use crate::{connect, count, is_sqlite, run};

const ORDERS: Topic = Topic::ordered("orders");
const AUDIT: Topic = Topic::unordered("audit");
const MIB: i64 = 1 << 20;

/// Each has 10 KB, and one in fifty has the key `stuck`.
async fn publish(sql: &Sql, topic: &Topic, numbers: Range<usize>) {
    let key = |n: usize| if n.is_multiple_of(50) { "stuck" } else { "free" };
    let messages =
        Vec::from_iter(numbers.map(|n| Message::new(format!("{n:<10000}")).with_key(key(n))));
    let sender = sql.sender(topic).await.expect("a sender");
    for batch in messages.chunks(100) {
        assert!(sender.send(batch).await.iter().all(Result::is_ok));
    }
}

async fn take(instance: &dyn Subscription, count: usize) -> Vec<Delivery> {
    let mut taken = Vec::new();
    while taken.len() < count {
        taken.extend(receive(instance, count - taken.len(), 8 << 20).await);
    }
    taken
}

/// The bytes that the log takes on the disk. On PostgreSQL, it also skips the waits between steps.
async fn size(pool: &AnyPool) -> i64 {
    let sql = if is_sqlite(pool).await {
        "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    } else {
        run(pool, "UPDATE ferrybus_segments SET changed_at = now() - interval '2 minutes', check_at = now() - interval '1 second'").await;
        run(pool, "SELECT ferrybus_free_space()").await;
        "SELECT pg_total_relation_size('ferrybus_log_0') + pg_total_relation_size('ferrybus_log_1')"
    };
    sqlx::query_scalar(sql).fetch_one(pool).await.expect("a size")
}

#[tokio::test]
async fn a_stuck_key_and_a_stopped_group_keep_only_their_own_messages() {
    on_each_url(async |url| {
        let (sql, pool) = (adapter(url).await, connect(url).await);
        let bus = Bus::new(sql.clone());
        bus.provision(&ORDERS, "g").await.unwrap();
        bus.provision(&AUDIT, "stopped").await.unwrap();
        let instance = join(&sql, &ORDERS, "g").await;
        publish(&sql, &ORDERS, 0..1).await;
        let stuck = take(&*instance, 1).await;
        instance.set_blocked_keys(&[BlockedKey { topic: 0, key: "stuck".into() }]);
        // Each round has 40 MB, and every batch has a message that must stay.
        for round in 0..2 {
            publish(&sql, &AUDIT, round * 20..(round + 1) * 20).await;
            publish(&sql, &ORDERS, round * 4000 + 1..(round + 1) * 4000 + 1).await;
            acknowledge(&*instance, &take(&*instance, 3920).await).await;
            eventually("the space to be freed", async || size(&pool).await < 5 * MIB).await;
        }

        instance.set_blocked_keys(&[]);
        acknowledge(&*instance, &stuck).await;
        let (orders, audit) =
            (take(&*instance, 160).await, take(&*join(&sql, &AUDIT, "stopped").await, 40).await);
        assert!(orders.iter().map(text).eq((1..=160).map(|n| (n * 50).to_string())));
        assert!(audit.iter().map(text).eq((0..40).map(|n| n.to_string())));
        assert!(orders.iter().chain(&audit).all(|it| it.message.body().len() == 10_000));
    })
    .await;
}

#[tokio::test]
async fn five_groups_share_one_copy_which_stays_until_the_last_has_finished() {
    on_each_url(async |url| {
        let (sql, pool, groups) =
            (adapter(url).await, connect(url).await, ["a", "b", "c", "d", "e"]);
        for group in groups {
            Bus::new(sql.clone()).provision(&AUDIT, group).await.unwrap();
        }
        publish(&sql, &AUDIT, 0..3500).await;
        let mut instances = Vec::new();
        for group in groups {
            assert!((33 * MIB..45 * MIB).contains(&size(&pool).await));
            let instance = join(&sql, &AUDIT, group).await;
            acknowledge(&*instance, &take(&*instance, 3500).await).await;
            instances.push(instance);
        }
        eventually("the space to be freed", async || size(&pool).await < MIB).await;
    })
    .await;
}

/// A dump takes its snapshot first, and locks the tables a moment later.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_snapshot_still_sees_the_messages_that_were_finished_after_it() {
    let url = own_database().await;
    let (sql, pool) = (adapter(&url).await, connect(&url).await);
    Bus::new(sql.clone()).provision(&AUDIT, "g").await.unwrap();
    publish(&sql, &AUDIT, 0..3500).await;
    let mut dump =
        pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    let instance = join(&sql, &AUDIT, "g").await;
    acknowledge(&*instance, &take(&*instance, 3500).await).await;
    eventually("the segment to be marked", async || {
        assert!(size(&pool).await > 33 * MIB);
        count(&pool, "ferrybus_segments WHERE freed_at < now() - interval '1 second'").await == 1
    })
    .await;
    let seen = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM ferrybus_log");
    assert_eq!(seen.fetch_one(&mut *dump).await.unwrap(), 35);
    dump.commit().await.unwrap();
    eventually("the space to be freed", async || size(&pool).await < MIB).await;
}

/// The group `stopped` needs the ten, and no group needs the others.
async fn ten_needed_messages_beside(others: usize) -> (Bus, AnyPool) {
    let url = own_database().await;
    let (sql, pool) = (adapter(&url).await, connect(&url).await);
    let bus = Bus::new(sql.clone());
    bus.provision(&AUDIT, "stopped").await.expect("a group");
    bus.provision(&ORDERS, "gone").await.expect("a group");
    publish(&sql, &AUDIT, 0..10).await;
    publish(&sql, &ORDERS, 0..others).await;
    bus.delete_group(&ORDERS, "gone").await.expect("a deletion");
    (bus, pool)
}

/// A dump has no rows of a segment whose messages have all been moved.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_restored_segment_that_is_marked_as_freed_and_is_empty_costs_the_other_nothing() {
    let (bus, pool) = ten_needed_messages_beside(200).await;
    run(&pool, "UPDATE ferrybus_segments SET freed_at = now() - interval '1 hour', freed_by = 1")
        .await;
    eventually("the space to be freed", async || size(&pool).await < MIB).await;
    assert_eq!(bus.counts("audit", "stopped").await.unwrap().backlog, Some(10));
}

/// Each reader would pass the old copies for as long as the snapshot lasts.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_stopped_groups_messages_are_not_moved_under_an_old_snapshot() {
    let (bus, pool) = ten_needed_messages_beside(1000).await;
    let report = pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    for _ in 0..5 {
        size(&pool).await;
    }
    assert_eq!(count(&pool, "ferrybus_segments WHERE head = 1").await, 1);
    assert_eq!(count(&pool, "ferrybus_log_1").await, 0);
    report.commit().await.unwrap();
    eventually("the space to be freed", async || size(&pool).await < MIB).await;
    assert_eq!(bus.counts("audit", "stopped").await.unwrap().backlog, Some(10));
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_sequence_that_is_behind_its_data_refuses_a_publish_and_says_what_to_run() {
    let url = own_database().await;
    let (bus, pool) = (ferrybus::connect(&url).await.unwrap(), connect(&url).await);
    bus.provision(&AUDIT, "g").await.unwrap();
    let publish = || bus.publish_message(&AUDIT, Message::new("a"));
    run(&pool, "ALTER TABLE ferrybus_log ALTER number RESTART 500").await;
    publish().await.unwrap();
    run(&pool, "ALTER TABLE ferrybus_log ALTER number RESTART 1").await;
    let error = publish().await.unwrap_err().to_string();
    run(&pool, error.split_once("run: ").expect("advice").1).await;
    publish().await.unwrap();
    assert_eq!(bus.counts("audit", "g").await.unwrap().backlog, Some(2));
}

#[tokio::test]
async fn messages_that_someone_deletes_from_the_log_are_reported_and_block_nothing() {
    on_each_url(async |url| {
        let (sql, pool) = (adapter(url).await, connect(url).await);
        let bus = Bus::new(sql.clone());
        bus.provision(&AUDIT, "g").await.unwrap();
        publish(&sql, &AUDIT, 0..3).await;
        let first = join(&sql, &AUDIT, "g").await;
        take(&*first, 3).await;
        first.close().await;
        run(&pool, "DELETE FROM ferrybus_log").await;
        publish(&sql, &AUDIT, 3..4).await;
        let consumer =
            bus.consumer("g").on_raw(&AUDIT, async |_: Message, _: ferrybus::Context| Ok(()));
        let _running = consumer.start().await.unwrap();
        eventually("the rest", async || bus.counts("audit", "g").await.unwrap().backlog == Some(0))
            .await;
        eventually("a report", async || {
            format!("{:?}", bus.health().await).contains("deleted from `ferrybus_log`")
        })
        .await;
    })
    .await;
}
