//! Published means stored.

use std::sync::atomic::{AtomicUsize, Ordering};

use ferrybus::Error;
use ferrybus::adapter::{Sender, async_trait};
use futures_util::future::try_join_all;
use tokio::sync::Notify;

use super::prelude::*;
use crate::intercept::Interceptor;

cases!("publish":
    a_published_message_outlives_its_publisher,
    concurrent_publishes_arrive_once_each,
    publish_order_is_call_order,
    an_ordered_topic_requires_a_key,
    a_message_for_no_group_is_kept_or_refused,
    a_topic_may_allow_having_no_group,
    closing_sends_what_is_queued,
    a_failed_send_fails_the_queued_messages_of_its_key,
    a_publish_that_is_refused_at_the_call_fails_its_keys_pipelined_messages,
    a_send_that_fails_for_a_moment_is_repeated_in_order,
    a_timeout_says_that_the_outcome_is_unknown,
);

async fn a_published_message_outlives_its_publisher(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&JOBS, GROUP).await?, t.probe());
    let publisher = t.connect("").await?.with_source("/publisher");
    publisher.publish_message(&JOBS, Message::new("kept")).await?;
    publisher.close().await;
    let _running = consumer.on_raw(&JOBS, probe.accepting()).start().await?;
    let message = probe.text("kept").await?.message;
    ensure_eq!(message.source(), Some("/publisher"));
    ensure!(message.id().is_some() && message.time().is_some(), "no envelope: {message:?}");
    Ok(())
}

async fn concurrent_publishes_arrive_once_each(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(8, 100));
    let running = t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.accepting()).start().await?;
    let publishers = messages.chunks(100).map(|chunk| {
        let (t, chunk) = (t.clone(), chunk.to_vec());
        tokio::spawn(async move { t.publish(&JOBS, &chunk).await })
    });
    try_join_all(publishers).await?.into_iter().collect::<Result<()>>()?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages)
}

async fn publish_order_is_call_order(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    let calls: Vec<_> = numbered(2, 100)
        .into_iter()
        .map(|message| t.bus.publish_message(&ORDERS, message))
        .collect();
    for call in calls.into_iter().rev() {
        call.await?;
    }
    probe.distinct(200).await?;
    probe.check_key_order()
}

async fn an_ordered_topic_requires_a_key(t: Fixture) -> Result<()> {
    ensure_eq!(
        kind_of(t.bus.publish_message(&ORDERS, Message::new("no key")).await),
        Some(ErrorKind::InvalidMessage)
    );
    Ok(())
}

async fn a_message_for_no_group_is_kept_or_refused(t: Fixture) -> Result<()> {
    t.adopt(&JOBS, GROUP);
    let early = t.bus.publish_message(&JOBS, Message::new("early")).await;
    let mut expected = vec![Message::new("late")];
    if t.bus.capabilities().retains_history {
        early?;
        expected.push(Message::new("early"));
    } else {
        ensure_eq!(kind_of(early), Some(ErrorKind::NoGroup));
    }
    let probe = t.probe();
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    t.publish(&JOBS, &expected[..1]).await?;
    probe.distinct(expected.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&expected)
}

async fn a_topic_may_allow_having_no_group(t: Fixture) -> Result<()> {
    t.adopt(&JOBS, GROUP);
    t.publish(&JOBS.allow_no_group(), &numbered(1, 3)).await
}

async fn closing_sends_what_is_queued(t: Fixture) -> Result<()> {
    let (consumer, probe, publisher) =
        (t.group(&ORDERS, GROUP).await?, t.probe(), t.connect("").await?);
    numbered(3, 20)
        .into_iter()
        .for_each(|message| drop(publisher.publish_message(&ORDERS, message)));
    publisher.close().await;
    ensure_eq!(
        kind_of(publisher.publish_message(&ORDERS, keyed("k0", "late")).await),
        Some(ErrorKind::Closed)
    );
    let _running = consumer.on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(60).await?;
    probe.check_key_order()
}

/// Fails the first `failures` sends, each once the case lets it.
struct Failing {
    kind: ErrorKind,
    failures: AtomicUsize,
    sending: Notify,
    go_on: tokio::sync::Semaphore,
}

impl Failing {
    fn new(kind: ErrorKind, failures: usize, let_through: usize) -> Arc<Self> {
        Arc::new(Self {
            kind,
            failures: failures.into(),
            sending: Notify::new(),
            go_on: tokio::sync::Semaphore::new(let_through),
        })
    }
}

#[async_trait]
impl Interceptor for Failing {
    async fn send(&self, inner: &dyn Sender, batch: &[Message]) -> Vec<ferrybus::Result<()>> {
        if self
            .failures
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1))
            .is_err()
        {
            return inner.send(batch).await;
        }
        self.sending.notify_one();
        drop(self.go_on.acquire().await);
        vec![Err(Error::new(self.kind, "as planned")); batch.len()]
    }
}

async fn a_failed_send_fails_the_queued_messages_of_its_key(t: Fixture) -> Result<()> {
    let (probe, fault) = (t.probe(), Failing::new(ErrorKind::Other, 1, 0));
    let running = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    let bus = t.intercepted(fault.clone()).await?;
    let first = bus.publish_message(&ORDERS, keyed("a", "first"));
    t.within("the send", fault.sending.notified()).await?;
    let [queued, other] = [keyed("a", "queued"), keyed("b", "other")]
        .map(|message| bus.publish_message(&ORDERS, message));
    fault.go_on.add_permits(1);
    ensure_eq!(
        [first.await, queued.await, other.await].map(kind_of),
        [Some(ErrorKind::Other), Some(ErrorKind::EarlierSendFailed), None]
    );
    bus.publish_message(&ORDERS, keyed("a", "later")).await?;
    probe.distinct(2).await?;
    t.finish(running).await?;
    probe.check_once_each(&[Message::new("other"), Message::new("later")])
}

async fn a_publish_that_is_refused_at_the_call_fails_its_keys_pipelined_messages(
    t: Fixture,
) -> Result<()> {
    let probe = t.probe();
    let running = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    let messages = [
        keyed("a", "first").with_header("", "nameless"),
        keyed("a", "second"),
        keyed("b", "other"),
    ];
    let [first, second, other] = messages.map(|message| t.bus.publish_message(&ORDERS, message));
    ensure_eq!(
        [first.await, second.await, other.await].map(kind_of),
        [Some(ErrorKind::InvalidMessage), Some(ErrorKind::EarlierSendFailed), None]
    );
    t.bus.publish_message(&ORDERS, keyed("a", "later")).await?;
    probe.distinct(2).await?;
    t.finish(running).await?;
    probe.check_once_each(&[Message::new("other"), Message::new("later")])
}

async fn a_send_that_fails_for_a_moment_is_repeated_in_order(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    let bus = t.intercepted(Failing::new(ErrorKind::Unavailable, 3, 1)).await?;
    try_join_all(numbered(3, 20).into_iter().map(|message| bus.publish_message(&ORDERS, message)))
        .await?;
    probe.distinct(60).await?;
    probe.check_key_order()
}

async fn a_timeout_says_that_the_outcome_is_unknown(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    let fault = Failing::new(ErrorKind::Other, 0, 0);
    let bus = t.intercepted(fault.clone()).await?;
    bus.publish_message(&JOBS, Message::new("opens the topic")).await?;
    fault.failures.store(1, Ordering::SeqCst);
    let error = bus
        .with_timeout(millis(1500))
        .publish_message(&JOBS, Message::new("x"))
        .await
        .err()
        .context("it succeeded")?;
    ensure!(
        error.kind() == ErrorKind::Timeout && error.to_string().contains("outcome is unknown"),
        "{error:?}"
    );
    Ok(())
}
