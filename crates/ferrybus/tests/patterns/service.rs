//! The patterns as parts of a service, and their handlers' forms.

use std::time::Duration;

use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::testkit::TestBus;
use ferrybus::{Context, Message, Topic};
use tokio_util::sync::CancellationToken;

use crate::{Tx, effects, on_each};

const IN: Topic = Topic::unordered("in");
const OUT: Topic = Topic::unordered("out");

#[tokio::test]
async fn the_relay_stops_last_and_publishes_what_a_handler_committed_during_the_stop() {
    on_each(async |pool| {
        let bus = ferrybus::connect("memory://").await.unwrap().with_publish_hook(|outgoing| {
            outgoing.add_header("after", outgoing.cause().map_or(&[][..], Message::body));
        });
        let outbox = Outbox::open(pool.clone()).await.unwrap();
        let inbox = Inbox::open(pool.clone()).await.unwrap();
        bus.provision(&OUT, "reader").await.unwrap();
        let has_begun = CancellationToken::new();
        let begin = has_begun.clone();
        let handler = inbox.handler(async move |_: Message, tx: &mut Tx, _: Context| {
            begin.cancel();
            tokio::time::sleep(Duration::from_millis(300)).await;
            Ok(tx.publish_message(&OUT, Message::new("last words")).await?)
        });
        let relay = outbox.relay(&bus).poll_interval(Duration::from_secs(600));
        let service = bus.service().with(relay).with(bus.consumer("g").on_raw(&IN, handler));
        let work = async {
            let has_relay = async || outbox.status().await.unwrap().has_relay;
            crate::common::eventually("the relay's lease", has_relay).await;
            bus.publish_message(&IN, Message::new("first")).await.unwrap();
            has_begun.cancelled().await;
        };
        service.run_until(work).await.unwrap();
        let [sent] = &bus.peek("out", "reader", 9).await.unwrap()[..] else { panic!("not one") };
        assert_eq!(sent.message().headers().get_str("after"), Some("first"));
    })
    .await;
}

#[tokio::test]
async fn a_relay_that_stops_under_a_backlog_keeps_no_row_that_it_has_published() {
    const ROWS: u64 = 4000;
    on_each(async |pool| {
        let slow = ferrybus::connect("memory://").await.unwrap();
        let slow = slow.with_publish_hook(|_| std::thread::sleep(Duration::from_millis(2)));
        slow.provision(&OUT, "reader").await.unwrap();
        let outbox = Outbox::open(pool.clone()).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        for _ in 0..ROWS {
            tx.publish_message(&OUT, Message::new("row")).await.unwrap();
        }
        tx.commit().await.unwrap();
        let published = async || slow.counts("out", "reader").await.unwrap().backlog.unwrap();
        let begun = crate::common::eventually("a round", async || published().await > 0);
        slow.service().with(outbox.relay(&slow)).run_until(begun).await.unwrap();
        assert_eq!(outbox.status().await.unwrap().backlog + published().await, ROWS);
    })
    .await;
}

async fn with_anyhow(message: Message, tx: &mut Tx, _: Context) -> anyhow::Result<()> {
    crate::effect(tx, "once").await?;
    Ok(tx.publish_message(&OUT, Message::new(message.body().to_vec())).await?)
}

#[tokio::test]
async fn a_test_calls_an_inbox_handler_and_sees_its_outbox() {
    on_each(async |pool| {
        let (test, message) = (TestBus::new(), Message::new("x"));
        let outbox = Outbox::open(pool.clone()).await.unwrap();
        let handler = Inbox::open(pool.clone()).await.unwrap().handler(with_anyhow);
        let cx = test.context_of(&IN, message.clone()).build();
        for _ in 0..2 {
            handler(message.clone(), cx.clone()).await.unwrap();
        }
        test.relay(&outbox).await;
        assert_eq!((effects(&pool).await.len(), test.messages(&OUT).await.len()), (1, 1));
    })
    .await;
}
