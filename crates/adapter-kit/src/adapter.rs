//! A whole adapter, for a broker that has queues with visibility timeouts and conditional writes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{
    Adapter, BrokerUrl, Capabilities, Counts, DeadLetterStore, DirectReplies, GroupRecords,
    Listener, Peeked, Provision, Resource, Sender, Signal, Subscribe, Subscription, async_trait,
    errors,
};
use ferrybus_core::{ErrorKind, Message, Result, Topic};
use futures_util::future::try_join_all;

use crate::{
    Envelope, GroupQueues, PartitionedSubscription, Partitions, Queue, QueueDeadLetters,
    QueueSender, QueueSettings, StoredRecords, SubscriberCheck, TargetedSender, VersionedStore,
    found, unless,
};

/// The role of a group's queue of dead letters, in [`Names::of_group`](ferrybus_core::adapter::Names::of_group).
pub const DEAD: &str = "dead";
/// The role of its queue of retries, which it has on an unordered topic alone.
pub const RETRY: &str = "retry";

/// What [`QueueAdapter`] needs to know of a broker.
///
/// Calls may overlap, and may be dropped. Whatever is missing returns `NotFound`.
#[async_trait]
pub trait QueueBroker: Sized + Send + Sync + 'static {
    /// The URL schemes that it opens. The first is its name in telemetry.
    const SCHEMES: &'static [&'static str];
    /// The longest that [`Queue::set_visibility`] can hide a message for.
    const LONGEST_DELAY: Duration = Duration::from_secs(12 * 3600);

    /// Takes its own options from the URL, and connects. With [`BrokerUrl::finish`] in between, a
    /// misspelt option is reported even if the connection fails.
    async fn connect(url: &mut BrokerUrl, settings: QueueSettings) -> Result<Self>;

    /// Sets the broker's limits. The lease and the delays are set already.
    fn set_capabilities(&self, capabilities: &mut Capabilities);

    /// What a topic is made of, in the order to create it in.
    fn topic_resources(&self, topic: &Topic) -> Vec<Resource>;

    /// The same for a group, whose topic may not exist yet. What subscribes it comes last.
    async fn group_resources(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>>;

    /// Succeeds if the resource exists.
    async fn find(&self, resource: &Resource) -> Result<()>;

    /// Creates a resource. It may fail with `Conflict` if someone else has just done so.
    async fn create(&self, resource: &Resource) -> Result<()>;

    /// Deletes a resource. It is never called for one whose name is an alias.
    async fn delete(&self, resource: &Resource) -> Result<()>;

    /// The name of every queue, as [`Names`](ferrybus_core::adapter::Names) gave it. Others do no harm.
    async fn queue_names(&self) -> Result<Vec<String>>;

    /// What publishes to every group of a topic. It puts equal keys in the same partition.
    async fn topic(&self, topic: &str) -> Result<Arc<dyn QueueSender>>;

    /// The queues through which a group reads the topic: one for each partition, always in the same order.
    async fn partitions(&self, topic: &str, group: &str) -> Result<Vec<Arc<dyn Queue>>>;

    /// The group's queue for the role [`DEAD`] or [`RETRY`].
    async fn group_queue(&self, topic: &str, group: &str, role: &str) -> Result<Arc<dyn Queue>>;

    /// The group's documents. It does no I/O.
    fn store(&self, topic: &str, group: &str) -> Arc<dyn VersionedStore>;

    /// As [`Adapter::listen`].
    async fn listen(&self, _topic: &str) -> Result<Box<dyn Listener>> {
        Err(errors::unimplemented("Adapter::listen"))
    }

    /// As [`Adapter::direct_replies`].
    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        None
    }

    /// As [`Adapter::ping`].
    async fn ping(&self) -> Result<()>;

    /// As [`Adapter::close`].
    async fn close(&self) {}
}

/// An [`Adapter`] on a [`QueueBroker`]. Its URL takes `lease`, beside the options of every broker.
pub struct QueueAdapter<B> {
    broker: B,
    url: BrokerUrl,
    settings: QueueSettings,
}

impl<B: QueueBroker> QueueAdapter<B> {
    /// Connects to the broker that the URL names.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(B::SCHEMES, url)?;
        let settings = QueueSettings::take(&mut url, B::LONGEST_DELAY)?;
        let broker = B::connect(&mut url, settings).await?;
        url.finish()?;
        Ok(Self { broker, url, settings })
    }

    async fn absent(&self, mut resources: Vec<Resource>) -> Result<Vec<Resource>> {
        let look = async |resource| found(self.broker.find(resource).await);
        let mut answers =
            try_join_all(Vec::from_iter(resources.iter().map(look))).await?.into_iter();
        resources.retain(|_| answers.next().flatten().is_none());
        Ok(resources)
    }

    /// Returns one that is missing and may not be created.
    async fn ensure(&self, resources: Vec<Resource>, mode: Provision) -> Result<Option<Resource>> {
        for resource in self.absent(resources).await? {
            if mode != Provision::Create {
                return Ok(Some(resource));
            }
            let created = unless(ErrorKind::Conflict, self.broker.create(&resource).await);
            created.map_err(|error| error.context(format_args!("cannot create {resource}")))?;
        }
        Ok(None)
    }

    async fn check_ordering(&self, topic: &Topic) -> Result<()> {
        match found(self.broker.topic(topic.name()).await)?.and_then(|it| it.is_ordered()) {
            Some(is) if is != topic.is_ordered() => Err(errors::order_mismatch(topic)),
            _ => Ok(()),
        }
    }

    async fn delete_all(&self, resources: Vec<Resource>) -> Result<()> {
        let names = self.url.names();
        for resource in resources.iter().rev() {
            if !names.is_alias(resource.name()) {
                found(self.broker.delete(resource).await)?;
            }
        }
        Ok(())
    }

    async fn partitions(&self, topic: &str, group: &str) -> Result<Vec<Arc<dyn Queue>>> {
        found(self.broker.partitions(topic, group).await)?
            .ok_or_else(|| errors::missing_group(topic, group))
    }

    async fn queue(&self, topic: &str, group: &str, role: &str) -> Result<Arc<dyn Queue>> {
        found(self.broker.group_queue(topic, group, role).await)?
            .ok_or_else(|| errors::missing_group(topic, group))
    }

    async fn topic(&self, topic: &str) -> Result<Arc<dyn QueueSender>> {
        found(self.broker.topic(topic).await)?.ok_or_else(|| errors::missing_topic(topic))
    }
}

impl<B> fmt::Debug for QueueAdapter<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueueAdapter").field("url", &self.url).finish_non_exhaustive()
    }
}

#[async_trait]
impl<B: QueueBroker> Adapter for QueueAdapter<B> {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.settings.capabilities(B::SCHEMES[0]);
        // A queue stores a batch in any order.
        capabilities.keeps_batch_order = false;
        self.broker.set_capabilities(&mut capabilities);
        capabilities
    }

    fn provision(&self) -> Provision {
        self.url.provision()
    }

    fn broker_name(&self) -> Option<&str> {
        Some(self.url.broker_name())
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        self.check_ordering(topic).await?;
        match self.ensure(self.broker.topic_resources(topic), mode).await? {
            Some(_) => Err(errors::missing_topic(topic.name())),
            // Someone else may have made it in the meantime, with the other ordering.
            None => self.check_ordering(topic).await,
        }
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        let missing = self.ensure(self.broker.group_resources(topic, group).await?, mode).await?;
        missing.map_or(Ok(()), |it| Err(errors::missing_resource(topic.name(), group, &it)))
    }

    async fn missing(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        self.check_ordering(topic).await?;
        let mut resources = self.broker.topic_resources(topic);
        resources.extend(self.broker.group_resources(topic, group).await?);
        self.absent(resources).await
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        self.delete_all(self.broker.group_resources(topic, group).await?).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.check_ordering(topic).await?;
        self.delete_all(self.broker.topic_resources(topic)).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        let (queue, subscribers) = (self.topic(topic.name()).await?, SubscriberCheck::default());
        Ok(Box::new(TopicSender { queue, topic: topic.clone(), subscribers }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let (mut topics, group) = (Vec::new(), &request.group);
        for (place, topic) in request.topics.iter().enumerate() {
            let mut queues = self.partitions(topic.name(), group).await?;
            if let count @ Some(1..) = Some(queues.iter().map(|queue| queue.missed()).sum()) {
                let cause = "the broker dropped them unread; raise the topic's limits".to_owned();
                request.monitor.signal(Signal::MessagesLost { topic: place, count, cause });
            }
            let dead = self.queue(topic.name(), group, DEAD).await?;
            topics.push(if topic.is_ordered() {
                let partitions =
                    Partitions { queues, store: self.broker.store(topic.name(), group) };
                (GroupQueues { feeds: Vec::new(), retries: dead.clone(), dead }, Some(partitions))
            } else {
                let retries = self.queue(topic.name(), group, RETRY).await?;
                queues.push(retries.clone());
                (GroupQueues { feeds: queues, retries, dead }, None)
            });
        }
        Ok(Box::new(PartitionedSubscription::join(request, self.settings, topics).await?))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        self.url.provision().check_temporary("a subscription")?;
        self.broker.listen(topic.name()).await
    }

    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        self.broker.direct_replies()
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(StoredRecords(self.broker.store(topic, group))))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let (queues, names) = (self.broker.queue_names().await?, self.url.names());
        Ok(queues.iter().filter_map(|name| names.group_of(name, DEAD)).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let (mut counts, mut queues) = (Counts::default(), self.partitions(topic, group).await?);
        counts.lost = queues.iter().map(|queue| queue.missed()).sum();
        queues.extend(found(self.queue(topic, group, RETRY).await)?);
        let waiting = Vec::from_iter(queues.iter().map(|queue| queue.message_count()));
        counts.backlog = try_join_all(waiting).await?.into_iter().sum();
        counts.dead_letters = self.queue(topic, group, DEAD).await?.message_count().await?;
        Ok(counts)
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        let mut queues = self.partitions(topic, group).await?;
        queues.extend(found(self.queue(topic, group, RETRY).await)?);
        let peeks = Vec::from_iter(queues.iter().map(|queue| queue.peek(max)));
        Ok(Peeked::oldest(try_join_all(peeks).await?.concat(), max))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let dead = self.queue(topic, group, DEAD).await?;
        let retries = found(self.queue(topic, group, RETRY).await)?;
        Ok(Arc::new(QueueDeadLetters {
            is_ordered: retries.is_none(),
            replays: match retries {
                Some(queue) => Ok(queue),
                // They take their turn in the topic, so that they never run beside their key.
                None => self
                    .topic(topic)
                    .await
                    .and_then(|it| TargetedSender::through(&self.url.names(), topic, group, it)),
            },
            topic: topic.to_owned(),
            group: group.to_owned(),
            records: self.records(topic, group).map(Arc::from),
            retention: dead.retention().await?,
            settings: self.settings,
            dead,
        }))
    }

    async fn ping(&self) -> Result<()> {
        self.broker.ping().await
    }

    async fn close(&self) {
        self.broker.close().await;
    }
}

struct TopicSender {
    queue: Arc<dyn QueueSender>,
    topic: Topic,
    subscribers: SubscriberCheck,
}

#[async_trait]
impl Sender for TopicSender {
    fn max_message_bytes(&self) -> Option<usize> {
        self.queue.max_message_bytes()
    }

    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        match self.subscribers.check(&self.topic, self.queue.has_subscribers()).await {
            Ok(()) => {
                self.queue.put(&Vec::from_iter(batch.iter().cloned().map(Envelope::from))).await
            }
            Err(error) => vec![Err(error); batch.len()],
        }
    }
}
