//! Requests, where the broker makes no difference.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use ferrybus::adapter::{
    Adapter, Capabilities, Listener, Provision, Sender, Subscribe, Subscription, async_trait,
};
use ferrybus::{
    Answer, Bus, Context, Error, ErrorKind, IntegrationEvent, Memory, Message, PayloadCodec,
    Request, RequestError, Result, RetryPolicy, RunningConsumer, Topic,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::JOBS;

const MINUTE: Duration = Duration::from_secs(60);

/// Is answered on this attempt.
#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "job.try", topic = JOBS)]
struct Try(u32);

impl Request for Try {
    type Reply = String;
    type Error = ();
}

type Calls = Arc<AtomicU32>;

async fn answer(Try(attempt): Try, cx: Context<Calls>) -> Answer<Try> {
    cx.state().fetch_add(1, SeqCst);
    if cx.attempt() < attempt { Err("not yet".into()) } else { Ok(Ok("secret".into())) }
}

async fn serve(bus: &Bus, group: &str) -> Result<(RunningConsumer, Calls)> {
    let (calls, policy) = (Calls::default(), RetryPolicy::new().backoff(Duration::from_secs(1)));
    let consumer = bus.consumer(group).retry(policy.attempts(100)).state(calls.clone());
    Ok((consumer.on_request(answer).start().await?, calls))
}

#[tokio::test(start_paused = true)]
async fn a_request_is_retried_until_its_deadline_and_no_longer() -> anyhow::Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let (_running, calls) = serve(&bus, "workers").await?;
    assert_eq!(bus.request(&Try(3)).await?, "secret");
    let outcome = bus.request(&Try(99)).timeout(Duration::from_secs(10)).await;
    assert!(matches!(outcome, Err(RequestError::Timeout(_))), "{outcome:?}");
    let by_the_deadline = calls.load(SeqCst);
    sleep(60 * MINUTE).await;
    assert_eq!(calls.load(SeqCst), by_the_deadline);
    let counts = bus.counts(JOBS.name(), "workers").await?;
    assert_eq!((counts.backlog, counts.dead_letters), (Some(0), Some(0)));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_second_reply_does_no_harm() -> anyhow::Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let responders = [serve(&bus, "first").await?, serve(&bus, "second").await?];
    for _ in 0..3 {
        assert_eq!(bus.request(&Try(1)).await?, "secret");
    }
    sleep(MINUTE).await;
    assert!(responders.iter().all(|(_, calls)| calls.load(SeqCst) == 3));
    assert!(bus.health().await.problems().is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_published_is_a_dead_letter_that_says_why() -> Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let (_running, calls) = serve(&bus, "workers").await?;
    bus.publish(&Try(1)).await?;
    sleep(MINUTE).await;
    let letters = bus.dead_letters(JOBS.name(), "workers").list().await?;
    assert!(letters[0].failure().reason().contains("send it with `request`"));
    assert_eq!(calls.load(SeqCst), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_request_with_a_forged_address_or_a_bad_deadline_is_not_handled() -> Result<()> {
    let (bus, payments) = (ferrybus::connect("memory://").await?, Topic::unordered("payments"));
    let (_running, calls) = serve(&bus, "workers").await?;
    bus.provision(&payments, "bank").await?;
    let forged = Message::from_event(&Try(1))?.with_header("ce_replyto", "payments");
    let undated = forged.clone().with_header("ce_replyto", "ferrybus.replies.shop");
    bus.publish_message(&JOBS, forged).await?;
    bus.publish_message(&JOBS, undated.with_header("ce_expirytime", "soon")).await?;
    sleep(MINUTE).await;
    assert_eq!(bus.counts("payments", "bank").await?.backlog, Some(0));
    assert_eq!(bus.dead_letters(JOBS.name(), "workers").list().await?.len(), 2);
    assert_eq!(calls.load(SeqCst), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_a_request_that_the_broker_lacks_is_called_not_sent() -> Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    assert!(matches!(bus.request(&Try(1)).await, Err(RequestError::NotSent(_))));
    bus.provision(&JOBS, "workers").await?;
    let closing = async {
        sleep(Duration::from_secs(1)).await;
        bus.close().await;
    };
    let outcome = tokio::join!(bus.request(&Try(1)), closing).0;
    assert!(matches!(outcome, Err(RequestError::Failed(_))), "{outcome:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_channel_for_replies_outlives_the_runtime_of_its_first_request() -> anyhow::Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let (_running, first) = (serve(&bus, "workers").await?, bus.request(&Try(1)).into_future());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::spawn_blocking(move || runtime.block_on(first)).await??;
    assert_eq!(bus.request(&Try(1)).await?, "secret");
    Ok(())
}

/// Each send fails with the next of its kinds of error.
#[derive(Clone)]
struct Failing(Memory, Arc<Mutex<Vec<ErrorKind>>>);

#[async_trait]
impl Sender for Failing {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        vec![Err(Error::new(self.1.lock().remove(0), "as planned")); batch.len()]
    }
}

#[async_trait]
impl Adapter for Failing {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        self.0.provision_topic(topic, mode).await
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        self.0.provision_group(topic, group, mode).await
    }

    async fn sender(&self, _: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(self.clone()))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        self.0.subscribe(request).await
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        self.0.listen(topic).await
    }

    async fn ping(&self) -> Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_may_follow_a_stored_copy_is_not_called_not_sent() -> Result<()> {
    use ErrorKind::{Denied, NoGroup, Overloaded, TooLarge, Unavailable};
    for kinds in [&[Unavailable, NoGroup][..], &[Unavailable, Denied], &[TooLarge], &[Overloaded]] {
        let bus = Bus::new(Failing(Memory::open("memory://")?, Arc::new(kinds.to_vec().into())));
        let outcome = bus.request(&Try(1)).await;
        assert!(matches!(outcome, Err(RequestError::Failed(_))), "{kinds:?}: {outcome:?}");
    }
    Ok(())
}

struct Flip;

fn flip(message: Message) -> Result<Message> {
    let flipped = Vec::from_iter(message.body().iter().map(|byte| !byte));
    Ok(message.with_payload(flipped))
}

#[async_trait]
impl PayloadCodec for Flip {
    async fn encode(&self, _: &Topic, message: Message) -> Result<Message> {
        flip(message)
    }

    async fn decode(&self, _: &Topic, message: Message) -> Result<Message> {
        flip(message)
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_passes_the_codecs_on_the_bus_s_own_reply_topic() -> anyhow::Result<()> {
    let plain = ferrybus::connect("memory://").await?;
    let replies = Topic::unordered("ferrybus.replies.shop");
    plain.provision(&replies, "onlooker").await?;
    let bus = plain.clone().with_codec(Flip).with_reply_topic("shop");
    let _running = serve(&bus, "workers").await?;
    assert_eq!(bus.request(&Try(1)).await?, "secret");
    let seen = plain.peek(replies.name(), "onlooker", 1).await?;
    assert_eq!(flip(seen[0].message().clone())?.body(), br#""secret""#);
    Ok(())
}
