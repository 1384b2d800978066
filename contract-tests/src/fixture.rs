use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use ferrybus::adapter::Adapter;
use ferrybus::{
    Bus, Consumer, DeadLetter, ErrorKind, FailureKind, FailureRecord, Message, RetryPolicy,
    RunningConsumer, Topic,
};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::intercept::{Intercepted, Interceptor, Passive};
use crate::proxy::Proxy;
use crate::skips::Needs;
use crate::{Probe, Target, Unsupported};

/// The ordered topic of most cases.
pub const ORDERS: Topic = Topic::ordered("orders").with_partitions(4);
/// The unordered topic of most cases.
pub const JOBS: Topic = Topic::unordered("jobs").with_partitions(2);

/// Three attempts, with little time in between.
pub(crate) const QUICK: RetryPolicy =
    RetryPolicy::new().attempts(3).backoff(Duration::from_millis(20));
/// The group of most cases.
pub(crate) const GROUP: &str = "workers";

pub(crate) fn keyed(key: &str, text: &str) -> Message {
    Message::new(text.to_owned()).with_key(key.to_owned())
}

/// `each` messages for each of `keys` keys, interleaved. Their texts are `KEY:N`.
pub(crate) fn numbered(keys: usize, each: usize) -> Vec<Message> {
    (0..each)
        .flat_map(|n| (0..keys).map(move |key| keyed(&format!("k{key}"), &format!("k{key}:{n}"))))
        .collect()
}

/// A dead letter as a consumer would bury it now.
pub(crate) fn dead_letter(topic: &Topic, message: Message) -> DeadLetter {
    let mut failure = FailureRecord::new(topic.name(), GROUP);
    failure.push(FailureKind::Permanent, "as planned", Duration::ZERO);
    DeadLetter::of_delivery(message, failure, Some(fastrand::u64(..)))
}

/// Each topic, with a group if it has one.
type Created = HashSet<(Topic, Option<String>)>;

/// One case's namespace on the broker. What it provisions is deleted afterwards.
#[derive(Clone)]
pub struct Fixture {
    pub(crate) target: Arc<Target>,
    namespace: String,
    pub(crate) bus: Bus,
    created: Arc<Mutex<Created>>,
}

pub(crate) fn with_options(url: &str, options: &str) -> String {
    format!("{url}{}{options}", if url.contains('?') { '&' } else { '?' })
}

pub(crate) async fn connect(
    target: &Target,
    url: String,
    interceptor: Arc<dyn Interceptor>,
) -> Result<Bus> {
    let watched = Intercepted((target.open)(url).await?, Arc::new(target.defaults.clone()));
    Ok(Bus::new(Intercepted(Arc::new(watched) as Arc<dyn Adapter>, interceptor)))
}

impl Fixture {
    pub(crate) async fn new(target: Arc<Target>) -> Result<Self> {
        let namespace = format!("t{:08x}", fastrand::u32(..));
        let bus = connect(
            &target,
            with_options(&target.url, &format!("namespace={namespace}")),
            Arc::new(Passive),
        )
        .await?;
        Ok(Self { target, namespace, bus, created: Arc::default() })
    }

    /// The case's bus.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// The prefix of the case's resources.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The broker's URL, with the case's namespace and these options.
    pub fn url(&self, options: &str) -> String {
        self.url_through(&self.target.url, options)
    }

    pub(crate) fn url_through(&self, base: &str, options: &str) -> String {
        with_options(base, &format!("namespace={}&{options}", self.namespace))
    }

    /// Another bus on the same namespace, with these URL options.
    pub async fn connect(&self, options: &str) -> Result<Bus> {
        connect(&self.target, self.url(options), Arc::new(Passive)).await
    }

    pub(crate) async fn connect_hasty(&self) -> Result<Bus> {
        self.connect(&self.target.hasty_options).await
    }

    pub(crate) async fn intercepted(&self, interceptor: Arc<dyn Interceptor>) -> Result<Bus> {
        connect(&self.target, self.url(""), interceptor).await
    }

    pub(crate) async fn adapter(&self) -> Result<Arc<dyn Adapter>> {
        Ok((self.target.open)(self.url("")).await?)
    }

    /// An adapter for any URL, which can also be made a bus.
    pub(crate) async fn open(&self, url: &str) -> Result<Intercepted<Arc<dyn Adapter>>> {
        let adapter = (self.target.open)(url.to_owned()).await?;
        Ok(Intercepted(adapter, Arc::new(self.target.defaults.clone())))
    }

    /// Starts the proxy, and returns a URL with these options that leads through it.
    pub(crate) async fn proxy(&self, options: &str) -> Result<(Proxy, String)> {
        self.target.has_server()?;
        let needs = Needs("Target::proxy", "there is no connection that the suite can intercept");
        let detour = self.target.detour.as_ref().ok_or(needs)?;
        Ok((Proxy::start(detour).await?, self.url_through(&detour.url, options)))
    }

    /// A bus whose lease is short enough for a case to outlast.
    pub(crate) async fn connect_with_short_lease(&self) -> Result<Bus> {
        let bus = self.connect_hasty().await?;
        let is_short = bus.capabilities().lease.is_none_or(|lease| lease <= Duration::from_secs(7));
        anyhow::ensure!(
            is_short,
            Needs("Target::hasty_options", "the lease is too long to outlast")
        );
        Ok(bus)
    }

    /// Stores dead letters for the usual group.
    pub(crate) async fn put(&self, topic: &Topic, letters: &[DeadLetter]) -> Result<()> {
        let adapter = self.adapter().await?;
        let results = adapter.dead_letters(topic.name(), GROUP).await?.put(letters).await;
        adapter.close().await;
        Ok(results.into_iter().collect::<ferrybus::Result<()>>()?)
    }

    /// An empty probe.
    pub fn probe(&self) -> Probe {
        Probe::new(self.target.patience)
    }

    /// Has a group deleted afterwards, although the fixture did not provision it.
    pub fn adopt(&self, topic: &Topic, group: &str) {
        self.created.lock().insert((topic.clone(), Some(group.to_owned())));
    }

    /// Has a topic deleted afterwards that has no group.
    pub fn adopt_topic(&self, topic: &Topic) {
        self.created.lock().insert((topic.clone(), None));
    }

    /// Skips a case about broadcasts or requests, if the broker can have none.
    pub(crate) fn has_listeners(&self) -> Result<()> {
        self.bus.capabilities().no_listeners.map_or(Ok(()), |limit| Err(Unsupported(limit).into()))
    }

    /// Provisions a group, and begins a consumer for it that makes three quick attempts.
    pub async fn group(&self, topic: &Topic, group: &str) -> Result<Consumer> {
        self.adopt(topic, group);
        self.bus.provision(topic, group).await?;
        Ok(self.bus.consumer(group).retry(QUICK))
    }

    /// Publishes in order, and waits for every result.
    pub async fn publish(&self, topic: &Topic, messages: &[Message]) -> Result<()> {
        try_join_all(
            messages.iter().map(|message| self.bus.publish_message(topic, message.clone())),
        )
        .await?;
        Ok(())
    }

    /// Waits for something, with the target's patience.
    pub async fn within<T>(&self, what: &str, waiting: impl Future<Output = T>) -> Result<T> {
        timeout(self.target.patience, waiting).await.with_context(|| format!("waiting for {what}"))
    }

    /// Asks again and again until `check` returns something.
    pub async fn eventually<T>(
        &self,
        what: &str,
        mut check: impl AsyncFnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let asking = async {
            loop {
                if let Some(found) = check().await? {
                    return Ok(found);
                }
                sleep(Duration::from_millis(50)).await;
            }
        };
        self.within(what, asking).await?
    }

    /// Waits until a group has at least this many dead letters. Their queue may not be there yet.
    pub async fn dead_letters(
        &self,
        topic: &Topic,
        group: &str,
        count: usize,
    ) -> Result<Vec<DeadLetter>> {
        let queue = self.bus.dead_letters(topic.name(), group);
        self.eventually("dead letters", async || match queue.list().await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            listed => Ok(Some(listed?).filter(|letters| letters.len() >= count)),
        })
        .await
    }

    /// Waits until a bus's health has a problem with these words, and returns its text.
    pub async fn complaint(&self, bus: &Bus, words: &str) -> Result<String> {
        self.eventually(&format!("health to say {words:?}"), async || {
            Ok(bus.health().await.problems().iter().find(|text| text.contains(words)).cloned())
        })
        .await
    }

    /// Stops a consumer once it has nothing more to do, so that anything unwanted has had time to come.
    pub async fn finish(&self, consumer: RunningConsumer) -> Result<()> {
        self.within("the consumer to fall idle", consumer.idle_for(Duration::from_millis(700)))
            .await?;
        Ok(consumer.stop().await?)
    }

    pub(crate) async fn clean_up(&self) -> Result<()> {
        let created = std::mem::take(&mut *self.created.lock());
        // One case says that an adapter cannot delete, and not all of them.
        let excuse = |error: ferrybus::Error| {
            if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) }
        };
        for (topic, group) in &created {
            if let Some(group) = group {
                self.bus.delete_group(topic, group).await.or_else(excuse)?;
            }
        }
        for topic in created.iter().map(|(topic, _)| topic).collect::<HashSet<_>>() {
            self.bus.delete_topic(topic).await.or_else(excuse)?;
        }
        self.bus.close().await;
        Ok(())
    }
}
