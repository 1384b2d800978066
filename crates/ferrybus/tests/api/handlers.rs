//! The forms that a handler and a key can have, and what reaches a handler beside its event.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use ferrybus::middleware::Request;
use ferrybus::{
    Batch, Bus, Consumer, Context, FailureKind, HandlerError, HandlerResult, IntegrationEvent,
    Message, ResultExt, RetryPolicy, Topic,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tower::util::MapRequestLayer;

use crate::{Cancelled, JOBS, Queued};

/// Like a pool, it is a handle whose futures borrow it.
#[derive(Clone, Default)]
struct Pool(Arc<Mutex<Vec<String>>>);

impl Pool {
    async fn save(&self, text: impl ToString) -> std::io::Result<()> {
        tokio::task::yield_now().await;
        self.0.lock().push(text.to_string());
        Ok(())
    }
}

async fn run_on_one<S: Send + Sync + 'static>(bus: &Bus, consumer: Consumer<S>, message: Message) {
    let consumer = consumer.retry(RetryPolicy::new().attempts(2)).max_messages(1);
    let running = consumer.start().await.expect("it starts");
    bus.publish_message(&JOBS, message).await.expect("it is stored");
    running.stopped().await;
}

fn queued(number: u32) -> Message {
    Message::from_event(&Queued(number)).expect("JSON")
}

#[tokio::test(start_paused = true)]
async fn an_async_closure_may_capture_a_pool() {
    let (bus, pool) = (ferrybus::connect("memory://").await.unwrap(), Pool::default());
    let saved = pool.0.clone();
    let consumer = bus.consumer("g").on(async move |Queued(number), cx| {
        pool.save(format!("{number} in {}", cx.group())).await?;
        Ok(())
    });
    run_on_one(&bus, consumer, queued(7)).await;
    assert_eq!(*saved.lock(), ["7 in g"]);
}

fn parse(text: &str) -> anyhow::Result<u32> {
    Ok(text.parse::<u32>().context("not a number").permanent()?)
}

async fn with_anyhow(Queued(number): Queued, _: Context) -> anyhow::Result<()> {
    anyhow::ensure!(number > 0, "the bank is busy");
    parse("x").map(drop).context("cannot charge")
}

async fn batch_with_anyhow(_: Batch<Queued>) -> anyhow::Result<Vec<HandlerResult>> {
    anyhow::bail!(HandlerError::permanent("all wrong"))
}

#[tokio::test(start_paused = true)]
async fn a_handler_may_return_anyhow_and_still_say_permanent() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    for number in [0, 1] {
        run_on_one(&bus, bus.consumer("g").on(with_anyhow), queued(number)).await;
    }
    let consumer = bus.consumer("g").on_batch(1, Duration::ZERO, batch_with_anyhow);
    run_on_one(&bus, consumer, queued(0)).await;
    let letters = bus.dead_letters("jobs", "g").list().await.unwrap();
    let failures = letters.iter().map(|it| it.failure());
    assert_eq!(
        Vec::from_iter(failures.map(|it| (it.kind(), it.attempts(), it.reason()))),
        [
            (FailureKind::Transient, 2, "the bank is busy"),
            (
                FailureKind::Permanent,
                1,
                "cannot charge: not a number: invalid digit found in string"
            ),
            (FailureKind::Permanent, 1, "all wrong"),
        ]
    );
}

#[test]
fn the_outermost_verdict_survives_any_number_of_trips_through_anyhow() {
    let trip = |error: HandlerError| HandlerError::from(anyhow::Error::from(error));
    let error = trip(trip(HandlerError::unavailable("down")));
    assert_eq!((error.is_unavailable(), &*error.to_string()), (true, "down"));
    let error = trip(HandlerError::transient(parse("x").unwrap_err()));
    assert_eq!(error.kind(), FailureKind::Transient);
    assert_eq!(error.to_string(), "not a number: invalid digit found in string");
}

#[tokio::test(start_paused = true)]
async fn a_closure_needs_no_annotation_wherever_it_is_written() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let bound = async |_: Queued, _: Context| Ok(());
    let consumer = bus.consumer("g").on(bound).on(|_: Cancelled, _| async { Err("no".into()) });
    run_on_one(&bus, consumer, queued(0)).await;
    assert_eq!(bus.counts("jobs", "g").await.unwrap(), ferrybus::Counts::new(0, 0));
}

#[test]
fn a_key_may_be_a_nested_field_or_a_method() {
    const KEYED: Topic = Topic::ordered("keyed");
    #[derive(Serialize, Deserialize, IntegrationEvent)]
    #[event(name = "inner", topic = KEYED, key = account())]
    struct Inner {
        bank: (u8, u8),
    }
    impl Inner {
        fn account(&self) -> String {
            format!("{}/{}", self.bank.0, self.bank.1)
        }
    }
    #[derive(Serialize, Deserialize, IntegrationEvent)]
    #[event(name = "outer", topic = KEYED, key = inner.bank.1)]
    struct Outer {
        inner: Inner,
    }
    #[derive(Serialize, Deserialize, IntegrationEvent)]
    #[event(name = "tuple", topic = KEYED, key = 0)]
    struct Tuple(u8);

    let outer = Outer { inner: Inner { bank: (4, 2) } };
    assert_eq!(
        [outer.key(), outer.inner.key(), Tuple(9).key()].map(Option::unwrap),
        ["2", "4/2", "9"]
    );
}

#[tokio::test(start_paused = true)]
async fn middleware_passes_typed_data_and_a_hook_adds_headers() {
    const OUT: Topic = Topic::unordered("out");
    struct Tenant(&'static str);
    let bus = ferrybus::connect("memory://").await.unwrap().with_publish_hook(|outgoing| {
        outgoing.add_header("region", outgoing.topic().name());
        if let Some(cause) = outgoing.cause() {
            outgoing.add_header("after", cause.body());
        }
    });
    bus.provision(&OUT, "reader").await.unwrap();
    let attach = |name| {
        MapRequestLayer::new(move |mut request: Request| {
            request.messages_mut()[0].insert_extension(Tenant(name));
            request
        })
    };
    let own = bus.clone();
    let consumer = bus.consumer("g").layer(attach("outer")).layer(attach("inner"));
    let consumer = consumer.on(async move |_: Queued, cx| {
        assert!(cx.extension::<u8>().is_none());
        let Tenant(name) = cx.extension().ok_or("no tenant")?;
        cx.publish_message(&OUT, Message::new(*name)).await?;
        Ok(own.publish_message(&OUT, Message::new("bus").with_header("region", "own")).await?)
    });
    run_on_one(&bus, consumer, queued(7)).await;
    let sent = bus.peek("out", "reader", 10).await.unwrap();
    let seen = sent.iter().map(|it| it.message()).map(|message| {
        let header = |name| message.headers().get_str(name).unwrap_or_default();
        (message.body(), header("region"), header("after"))
    });
    assert_eq!(Vec::from_iter(seen), [(&b"inner"[..], "out", "7"), (b"bus", "own", "7")]);
}
