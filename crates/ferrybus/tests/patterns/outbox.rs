use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::{Any, AnyConnection, AnyPool, raw_sql};
use ferrybus::{
    Bus, Context, Dispatcher, DomainEvent, ErrorKind, HandlerResult, Message, RunningConsumer,
    Topic,
};
use tokio_util::task::AbortOnDropHandle;

use crate::common::{self, eventually};
use crate::proxy::Proxy;
use crate::{Tx, count, effect, effects, on_each, run};

const ORDERS: Topic = Topic::ordered("orders");

struct Shop {
    pool: AnyPool,
    outbox: Outbox<Any>,
    bus: Bus,
    seen: Arc<Mutex<Vec<String>>>,
    _consumer: RunningConsumer,
}

fn keyed(text: &str) -> Message {
    Message::new(text.to_owned()).with_key(text[..1].to_owned())
}

impl Shop {
    async fn open(pool: AnyPool) -> Self {
        Self::on(pool, "memory://").await
    }

    async fn on(pool: AnyPool, broker: &str) -> Self {
        let (bus, seen) = (ferrybus::connect(broker).await.expect("a bus"), Arc::default());
        let note = async |message: Message, cx: Context<Arc<Mutex<Vec<String>>>>| {
            cx.state().lock().expect("a lock").push(String::from_utf8(message.body().into())?);
            Ok(())
        };
        let consumer = bus
            .consumer("g")
            .state(Arc::clone(&seen))
            .concurrency(1)
            .on_raw(&ORDERS, note)
            .start()
            .await;
        let outbox = Outbox::open(pool.clone()).await.expect("an outbox");
        Self { pool, outbox, bus, seen, _consumer: consumer.expect("a consumer") }
    }

    /// Dropping it is a kill.
    fn relay(&self) -> AbortOnDropHandle<ferrybus::Result<()>> {
        let relay = self.outbox.relay(&self.bus).lease(Duration::from_secs(2));
        AbortOnDropHandle::new(tokio::spawn(relay.run_until(std::future::pending::<()>())))
    }

    /// The first letter of a text is its key.
    async fn adding(&self, texts: &[&str]) -> Tx {
        let mut tx = self.pool.begin().await.expect("a transaction");
        for text in texts {
            tx.publish_message(&ORDERS, keyed(text)).await.expect("a row");
        }
        tx
    }

    async fn add(&self, texts: &[&str]) {
        self.adding(texts).await.commit().await.expect("a commit");
    }

    /// Makes a row too large for the broker.
    async fn spoil(&self, id: i64) {
        let spoil = ferrybus::sqlx::query("UPDATE ferrybus_outbox SET payload = $1 WHERE id = $2");
        spoil.bind(vec![0_u8; 17 << 20]).bind(id).execute(&self.pool).await.expect("a row");
    }

    async fn sees(&self, expected: &[&str]) {
        let seen = || self.seen.lock().expect("a lock").clone();
        eventually(&format!("{expected:?}"), async || seen().len() >= expected.len()).await;
        assert_eq!(seen(), expected);
    }
}

#[tokio::test]
async fn only_what_is_committed_is_published_and_then_deleted() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        shop.adding(&["a0"]).await.rollback().await.unwrap();
        let mut tx = shop.adding(&["a1", "a2"]).await;
        let keyless = tx.publish_message(&ORDERS, Message::new("x")).await;
        assert_eq!(keyless.unwrap_err().kind(), ErrorKind::InvalidMessage);
        tx.commit().await.unwrap();
        let status = shop.outbox.status().await.unwrap();
        assert!(
            status.backlog == 2 && status.oldest_age.is_some() && !status.has_relay,
            "{status:?}"
        );
        let _relay = shop.relay();
        shop.sees(&["a1", "a2"]).await;
        eventually("no rows", async || count(&shop.pool, "ferrybus_outbox").await == 0).await;
    })
    .await;
}

#[derive(DomainEvent)]
struct Placed(&'static str);

async fn announce(order: &Placed, tx: &mut Tx) -> HandlerResult {
    effect(tx, order.0).await?;
    tx.publish_message(&ORDERS, keyed(order.0)).await?;
    if order.0 == "bad" { Err("no credit".into()) } else { Ok(()) }
}

#[tokio::test]
async fn a_domain_handler_writes_to_the_transaction_or_fails_it() {
    on_each(async |pool| {
        let (shop, events) = (Shop::open(pool).await, Dispatcher::new().on(announce));
        for order in ["bad", "best"] {
            let mut tx = shop.pool.begin().await.unwrap();
            if events.dispatch(&Placed(order), &mut tx).await.is_ok() {
                tx.commit().await.unwrap();
            }
        }
        let _relay = shop.relay();
        shop.sees(&["best"]).await;
        assert_eq!(effects(&shop.pool).await, ["best"]);
    })
    .await;
}

#[tokio::test]
async fn a_scheduled_event_is_never_early_and_holds_back_no_other() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let mut tx = shop.adding(&[]).await;
        tx.publish_message_at(
            SystemTime::now() + Duration::from_secs(3600),
            &ORDERS,
            keyed("a-never"),
        )
        .await
        .unwrap();
        tx.commit().await.unwrap();
        shop.add(&["a-now"]).await;
        let _relay = shop.relay();
        shop.sees(&["a-now"]).await;
        let (mut tx, due) =
            (shop.adding(&[]).await, SystemTime::now() + Duration::from_millis(700));
        tx.publish_message_at(due, &ORDERS, keyed("a-later")).await.unwrap();
        tx.commit().await.unwrap();
        shop.sees(&["a-now", "a-later"]).await;
        assert!(SystemTime::now() >= due && shop.outbox.status().await.unwrap().scheduled == 1);
    })
    .await;
}

#[tokio::test]
async fn a_refused_row_holds_back_only_its_key_until_it_is_mended_or_dead() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let crowd = Vec::from_iter((2..1300).map(|number| format!("a{number}")));
        let crowd = Vec::from_iter(crowd.iter().map(String::as_str));
        shop.add(&[&["a1", "c1", "c2"], &crowd[..], &["b1"]].concat()).await;
        tokio::join!(shop.spoil(1), shop.spoil(2));
        let _relays = [shop.relay(), shop.relay()];
        shop.sees(&["b1"]).await;
        let stuck = shop.outbox.stuck(0).await.unwrap();
        assert!(
            stuck.len() == 2 && stuck[0].error.contains("too large") && stuck[0].attempts < 10,
            "{stuck:?}"
        );
        let health = async || shop.bus.health().await.to_string();
        eventually("health", async || health().await.contains("outbox row 1 is stuck")).await;
        assert_eq!(shop.outbox.retry(3).await.unwrap_err().kind(), ErrorKind::NotFound);

        shop.outbox.dead_letter(2).await.unwrap();
        shop.sees(&["b1", "c2"]).await;
        run(&shop.pool, "UPDATE ferrybus_outbox SET payload = key WHERE id = 1").await;
        shop.sees(&[&["b1", "c2", "a"], &crowd[..]].concat()).await;
        eventually("health", async || health().await == "healthy").await;
        run(&shop.pool, "UPDATE ferrybus_outbox SET payload = key WHERE id = 2").await;
        assert_eq!(shop.outbox.status().await.unwrap().dead, 1);
        shop.outbox.retry(2).await.unwrap();
        shop.sees(&[&["b1", "c2", "a"], &crowd[..], &["c"]].concat()).await;
    })
    .await;
}

#[tokio::test]
async fn another_relay_takes_over_from_one_that_died() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let first = shop.relay();
        shop.add(&["a1"]).await;
        eventually("no rows", async || count(&shop.pool, "ferrybus_outbox").await == 0).await;
        let _second = shop.relay();
        drop(first);
        shop.add(&["a2"]).await;
        shop.sees(&["a1", "a2"]).await;
    })
    .await;
}

/// SQLite has one writer, so none of this can happen there.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_late_commit_is_not_skipped_and_an_open_transaction_stalls_only_its_key() {
    let url = common::postgres().await;
    let shop = Shop::open(ferrybus::database::connect(&url).await.unwrap()).await;
    let _relay = shop.relay();
    let slow = shop.adding(&["a1"]).await;
    shop.adding(&["b0"]).await.rollback().await.unwrap();
    let others = async {
        shop.add(&["b1"]).await;
        shop.sees(&["b1"]).await;
        slow.commit().await.unwrap();
    };
    tokio::join!(shop.add(&["a2"]), others);
    shop.sees(&["b1", "a1", "a2"]).await;
}

#[tokio::test]
async fn two_relays_that_publish_at_once_keep_the_order_of_first_arrivals() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let texts = Vec::from_iter((0..400).map(|number| format!("a{number}")));
        let _relays = [shop.relay(), shop.relay()];
        let usurping = async {
            loop {
                run(&shop.pool, "UPDATE ferrybus_outbox_relay SET expires_at = 0").await;
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let adding = async {
            for chunk in texts.chunks(20) {
                shop.add(&Vec::from_iter(chunk.iter().map(String::as_str))).await;
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
            eventually("the last", async || shop.seen.lock().unwrap().contains(&texts[399])).await;
        };
        tokio::select! {
            _ = usurping => {}
            () = adding => {}
        }
        let (mut firsts, mut known) =
            (shop.seen.lock().unwrap().clone(), std::collections::HashSet::new());
        firsts.retain(|text| known.insert(text.clone()));
        assert_eq!(firsts, texts);
    })
    .await;
}

/// The broker is PostgreSQL, which the first relay reaches through a proxy.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_relay_that_has_lost_the_broker_blames_no_row_and_gives_way() {
    let (database, broker) = (common::postgres().await, common::postgres().await);
    let proxy = Proxy::new(&broker).await;
    let shop = Shop::on(ferrybus::database::connect(&database).await.unwrap(), &broker).await;
    let cut_off = shop
        .outbox
        .relay(&ferrybus::connect(&proxy.url).await.unwrap())
        .lease(Duration::from_secs(1));
    let story = async {
        eventually("a relay", async || shop.outbox.status().await.unwrap().has_relay).await;
        proxy.lead_to(None);
        proxy.cut().await;
        shop.add(&["a1", "a2"]).await;
        eventually("it to give way", async || !shop.outbox.status().await.unwrap().has_relay).await;
        assert_eq!(shop.outbox.stuck(0).await.unwrap(), []);
        let _other = shop.relay();
        shop.sees(&["a1", "a2"]).await;
    };
    cut_off.run_until(story).await.unwrap();
}

impl Shop {
    /// Adds a message of this many bytes, and then a small one in the same transaction.
    async fn try_size(&self, bytes: usize) -> Result<(), ErrorKind> {
        let mut tx = self.adding(&[]).await;
        let added = tx.publish_message(&ORDERS, keyed(&"a".repeat(bytes))).await;
        tx.publish_message(&ORDERS, keyed("a")).await.expect("a usable transaction");
        added.map_err(|error| error.kind())
    }
}

#[tokio::test]
async fn a_message_over_the_given_limit_is_refused_and_the_transaction_goes_on() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        shop.outbox.set_max_message_bytes(2000).await.unwrap();
        assert_eq!(
            [shop.try_size(1000).await, shop.try_size(2000).await],
            [Ok(()), Err(ErrorKind::TooLarge)]
        );
        shop.outbox.set_max_message_bytes(None).await.unwrap();
        assert_eq!(shop.try_size(2000).await, Ok(()));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kafka"]
async fn a_relay_gives_its_brokers_limit_to_its_own_outbox_alone() {
    let kafka = common::server("kafka");
    let kafka = ferrybus::connect(&kafka).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let other =
        Shop::open(crate::connect(&format!("sqlite://{}/a.db", folder.path().display())).await)
            .await;
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let relay = shop.outbox.relay(&kafka);
        assert_eq!(shop.try_size(5_000_000).await, Err(ErrorKind::TooLarge));
        assert_eq!(other.try_size(5_000_000).await, Ok(()));
        let stored = "ferrybus_outbox_limits WHERE broker_bytes > 0";
        relay
            .run_until(eventually("the limit", async || count(&shop.pool, stored).await == 1))
            .await
            .unwrap();
        // With the relay gone, this process knows no more than any other.
        assert_eq!(shop.try_size(5_000_000).await, Err(ErrorKind::TooLarge));
    })
    .await;
}

#[tokio::test]
async fn a_plain_connection_can_publish_only_inside_a_transaction() {
    on_each(async |pool| {
        let shop = Shop::open(pool).await;
        let mut connection = shop.pool.acquire().await.unwrap();
        let outside = connection.publish_message(&ORDERS, keyed("a-outside")).await;
        assert_eq!(outside.unwrap_err().kind(), ErrorKind::Config);
        for (text, end) in [("a-undone", "ROLLBACK"), ("a-kept", "COMMIT")] {
            let connection: &mut AnyConnection = &mut connection;
            raw_sql("BEGIN").execute(&mut *connection).await.unwrap();
            connection.publish_message(&ORDERS, keyed(text)).await.unwrap();
            raw_sql(end).execute(connection).await.unwrap();
        }
        drop(connection);
        let _relay = shop.relay();
        shop.sees(&["a-kept"]).await;
    })
    .await;
}
