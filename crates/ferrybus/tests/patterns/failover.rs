//! A failover from a real primary to its streaming replica, which lacks the last commits.

use std::future::pending;
use std::time::Duration;

use ferrybus::adapter::{Adapter, Demand, Monitor, Subscribe};
use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::saga::Orchestrator;
use ferrybus::sqlx::{self, AnyPool};
use ferrybus::{Bus, Context, HandlerResult, Message, Sql, Topic};
use tokio::sync::Barrier;

use crate::account::{Account, Balances, open};
use crate::common::brokers::brokers;
use crate::common::{self, eventually, schema_on};
use crate::proxy::Proxy;
use crate::trip::{Trip, trip};
use crate::{Background, Tx, connect, count, effect, effects, run};

const JOBS: Topic = Topic::unordered("jobs");
const SERVERS: [&str; 2] = ["postgres-primary", "postgres-replica"];

/// Each story has a schema and a proxy of its own, and all go through the failover together.
struct Cluster {
    primary: String,
    replica: String,
    step: Barrier,
}

impl Cluster {
    fn start(stories: usize) -> Self {
        for action in ["down", "up"] {
            brokers(&[action, SERVERS[0], SERVERS[1]]).expect("a primary and its replica");
        }
        let [primary, replica] = SERVERS.map(|name| brokers(&["url", name]).expect("a URL"));
        Self { primary, replica, step: Barrier::new(stories) }
    }

    async fn proxy(&self) -> Proxy {
        Proxy::new(&schema_on(&self.primary).await).await
    }

    /// Waits for every story, has one of them do the work, and waits for that.
    async fn together(&self, work: impl Future) {
        if self.step.wait().await.is_leader() {
            work.await;
        }
        self.step.wait().await;
    }

    /// What is written after this never reaches the replica.
    async fn stop_replicating(&self) {
        self.together(async {
            let (primary, replica) = (connect(&self.primary).await, connect(&self.replica).await);
            run(&primary, "CREATE TABLE replicated ()").await;
            eventually("the replica", async || {
                count(&replica, "pg_tables WHERE tablename = 'replicated'").await == 1
            })
            .await;
            run(&replica, "ALTER SYSTEM SET primary_conninfo = ''").await;
            run(&replica, "SELECT pg_reload_conf()").await;
            eventually("replication to stop", async || {
                count(&primary, "pg_stat_replication").await == 0
            })
            .await;
        })
        .await;
    }

    /// The old primary stays up, and refuses writes.
    async fn fail_over(&self, proxy: &Proxy) {
        self.together(async {
            let primary = connect(&self.primary).await;
            run(&primary, "ALTER SYSTEM SET default_transaction_read_only = on").await;
            run(&primary, "SELECT pg_reload_conf()").await;
            let fenced = "pg_settings WHERE name = 'transaction_read_only' AND setting = 'on'";
            eventually("the fence", async || count(&primary, fenced).await == 1).await;
            run(&connect(&self.replica).await, "SELECT pg_promote()").await;
        })
        .await;
        proxy.lead_to(Some(&self.replica));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        brokers(&["down", SERVERS[0], SERVERS[1]]);
    }
}

async fn add(pool: &AnyPool, text: &'static str) {
    let mut tx = pool.begin().await.expect("a transaction");
    tx.publish_message(&JOBS, Message::new(text)).await.expect("a row");
    tx.commit().await.expect("a commit");
}

/// The broker is on another server, where a lock holds the relay between its read and its delete.
async fn a_relay_deletes_only_what_it_sent(cluster: &Cluster, broker: &str) {
    let (proxy, bus) = (cluster.proxy().await, ferrybus::connect(broker).await.expect("a bus"));
    let (pool, at_broker) = (connect(&proxy.url).await, connect(broker).await);
    let outbox = Outbox::open(pool.clone()).await.expect("an outbox");
    bus.provision(&JOBS, "g").await.expect("a group");
    cluster.stop_replicating().await;
    let mut lock = at_broker.begin().await.expect("a transaction");
    sqlx::raw_sql("LOCK ferrybus_log").execute(&mut *lock).await.expect("a lock");
    add(&pool, "old").await;
    let _relay = Background::new(outbox.relay(&bus).run_until(pending::<()>()));
    let sending = "pg_locks WHERE NOT granted AND relation = 'ferrybus_log'::regclass";
    eventually("the send", async || count(&at_broker, sending).await > 0).await;

    cluster.fail_over(&proxy).await;
    proxy.cut().await;
    add(&pool, "new").await;
    assert_eq!(count(&pool, "ferrybus_outbox WHERE id = 1 AND payload = 'new'").await, 1);
    lock.commit().await.expect("a commit");
    eventually("an empty outbox", async || count(&pool, "ferrybus_outbox").await == 0).await;
    assert_eq!(count(&at_broker, "ferrybus_log WHERE data LIKE '%new'").await, 1);
}

/// An instance that is too busy to fetch sees no error, and still holds a message with the old id.
async fn a_consumer_settles_only_what_it_was_given(cluster: &Cluster) {
    let proxy = cluster.proxy().await;
    let adapter = Sql::connect(&format!("{}&lease=1h", proxy.url)).await.expect("an adapter");
    let bus = Bus::new(adapter.clone());
    bus.provision(&JOBS, "g").await.expect("a group");
    let request = Subscribe::new("g".into(), vec![JOBS], 10, Monitor::new(drop));
    let (instance, one) =
        (adapter.subscribe(request).await.expect("an instance"), Demand::new(1, 1000));
    cluster.stop_replicating().await;
    bus.publish_message(&JOBS, Message::new("old")).await.expect("a publish");
    let old = instance.receive(one).await.expect("a delivery").remove(0);

    cluster.fail_over(&proxy).await;
    proxy.cut().await;
    bus.publish_message(&JOBS, Message::new("new")).await.expect("a publish");
    // It may fetch or fail. Either way, the old receipt must not settle the new message.
    drop(instance.receive(one).await);
    eventually("the acknowledgement", async || {
        instance.acknowledge(&[old.receipt]).await[0].is_ok()
    })
    .await;
    let pool = connect(&proxy.url).await;
    assert_eq!(count(&pool, "ferrybus_log WHERE number = 1 AND data LIKE '%new'").await, 1);
    assert_eq!(bus.counts("jobs", "g").await.expect("counts").backlog, Some(1));
}

/// Their connections to the old primary stay open. Each has its own pool, so none fixes another's.
async fn every_pool_leaves_the_read_only_server(cluster: &Cluster) {
    async fn work(_: Message, tx: &mut Tx, _: Context) -> HandlerResult {
        Ok(effect(tx, "handled").await?)
    }
    let proxy = cluster.proxy().await;
    let pool = async || crate::widened(&connect(&proxy.url).await, 4).await;
    run(&pool().await, "CREATE TABLE effects (what text)").await;
    let (bus, inbox) =
        (ferrybus::connect(&proxy.url).await.expect("a bus"), Inbox::open(pool().await).await);
    let consumer = bus.consumer("g").on_raw(&JOBS, inbox.expect("an inbox").handler(work));
    let _consumer = consumer.start().await.expect("a consumer");
    let relay = Outbox::open(pool().await)
        .await
        .expect("an outbox")
        .relay(&bus)
        .lease(Duration::from_secs(1));
    let model =
        open(&pool().await).await.0.project(Balances::<1>::default()).await.expect("a projection");
    let trips = Orchestrator::open(pool().await, trip()).await.expect("an orchestrator");
    let _running = [
        Background::new(trips.run_until(&bus, pending::<()>())),
        Background::new(relay.run_until(pending::<()>())),
        Background::new(model.clone().run_until(pending::<()>())),
    ];
    cluster.stop_replicating().await;

    cluster.fail_over(&proxy).await;
    let fresh = connect(&proxy.url).await;
    add(&fresh, "job").await;
    open(&fresh).await.1.stream("a").execute(&1).await.expect("an event");
    eventually("the effect", async || effects(&fresh).await == ["handled"]).await;
    model.wait_for::<Account>("a", 1, Duration::from_secs(90)).await.expect("the projection");

    // Only a timer moves this instance, so no reply makes the orchestrator write.
    let mut tx = fresh.begin().await.expect("a transaction");
    trips.start(&mut tx, "a", &Trip::default()).await.expect("an instance");
    sqlx::raw_sql("UPDATE ferrybus_sagas SET due_at = 0").execute(&mut *tx).await.expect("a row");
    tx.commit().await.expect("a commit");
    eventually("the timeout", async || {
        count(&fresh, "ferrybus_sagas WHERE status = 'compensating'").await == 1
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn a_failover_loses_nothing_and_leaves_no_pool_behind() {
    let broker = common::postgres().await;
    let cluster = Cluster::start(3);
    tokio::join!(
        a_relay_deletes_only_what_it_sent(&cluster, &broker),
        a_consumer_settles_only_what_it_was_given(&cluster),
        every_pool_leaves_the_read_only_server(&cluster),
    );
}
