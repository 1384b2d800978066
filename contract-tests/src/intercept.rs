//! An adapter around another, to inject a fault or to watch.

use std::sync::Arc;
use std::time::SystemTime;

use ferrybus::adapter::{
    Adapter, Archive, BlockedKey, Burial, Capabilities, Counts, DeadLetterStore, Delivery, Demand,
    DirectReplies, GroupRecords, Listener, Peeked, Provision, Receipt, Resource, Retry, Sender,
    Subscribe, Subscription, async_trait,
};
use ferrybus::{Error, ErrorKind, Message, Result, Topic};
use tokio::sync::watch;

/// Each method passes the call on, unless it is overridden.
#[async_trait]
pub(crate) trait Interceptor: Send + Sync + 'static {
    fn records(&self, inner: Option<Box<dyn GroupRecords>>) -> Option<Box<dyn GroupRecords>> {
        inner
    }

    async fn subscribe(
        &self,
        inner: &dyn Adapter,
        request: Subscribe,
    ) -> Result<Box<dyn Subscription>> {
        inner.subscribe(request).await
    }

    async fn send(&self, inner: &dyn Sender, batch: &[Message]) -> Vec<Result<()>> {
        inner.send(batch).await
    }

    async fn receive(&self, inner: &dyn Subscription, demand: Demand) -> Result<Vec<Delivery>> {
        inner.receive(demand).await
    }

    async fn retry(&self, inner: &dyn Subscription, batch: &[Retry]) -> Vec<Result<()>> {
        inner.retry(batch).await
    }

    async fn bury(&self, inner: &dyn Subscription, batch: &[Burial]) -> Vec<Result<()>> {
        inner.bury(batch).await
    }

    async fn release(&self, inner: &dyn Subscription, batch: &[Receipt]) {
        inner.release(batch).await;
    }
}

pub(crate) struct Passive;

impl Interceptor for Passive {}

/// Hears when the runtime meets a method that the adapter left out, since it would go on trying.
#[derive(Clone, Default)]
pub(crate) struct Defaults(watch::Sender<Option<Error>>);

impl Defaults {
    fn note(&self, results: Vec<Result<()>>) -> Vec<Result<()>> {
        if let Some(Err(error)) = results.first()
            && error.kind() == ErrorKind::Unsupported
        {
            self.0.send_replace(Some(error.clone()));
        }
        results
    }

    pub async fn met(&self) -> Error {
        let error = self.0.subscribe().wait_for(Option::is_some).await.map(|it| it.clone());
        error.ok().flatten().expect("this holds the sender")
    }
}

#[async_trait]
impl Interceptor for Defaults {
    async fn retry(&self, inner: &dyn Subscription, batch: &[Retry]) -> Vec<Result<()>> {
        self.note(inner.retry(batch).await)
    }

    async fn bury(&self, inner: &dyn Subscription, batch: &[Burial]) -> Vec<Result<()>> {
        self.note(inner.bury(batch).await)
    }
}

pub(crate) struct Intercepted<T>(pub T, pub Arc<dyn Interceptor>);

#[async_trait]
impl Adapter for Intercepted<Arc<dyn Adapter>> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn provision(&self) -> Provision {
        self.0.provision()
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        self.0.provision_topic(topic, mode).await
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        self.0.provision_group(topic, group, mode).await
    }

    async fn missing(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        self.0.missing(topic, group).await
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        self.0.delete_group(topic, group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.0.delete_topic(topic).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(Intercepted(self.0.sender(topic).await?, self.1.clone())))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(Intercepted(self.1.subscribe(&*self.0, request).await?, self.1.clone())))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        self.0.listen(topic).await
    }

    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        self.0.direct_replies()
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        self.1.records(self.0.records(topic, group))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        self.0.groups().await
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        self.0.counts(topic, group).await
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        self.0.peek(topic, group, max).await
    }

    async fn instances(&self, topic: &str, group: &str) -> Result<Option<u64>> {
        self.0.instances(topic, group).await
    }

    async fn rewind(&self, topic: &str, group: &str, time: SystemTime) -> Result<()> {
        self.0.rewind(topic, group, time).await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        self.0.dead_letters(topic, group).await
    }

    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        self.0.foreign_dead_letters(name, replay_to).await
    }

    fn broker_name(&self) -> Option<&str> {
        self.0.broker_name()
    }

    async fn broker_detail(&self) -> Result<Option<String>> {
        self.0.broker_detail().await
    }

    fn archive(&self) -> Option<&dyn Archive> {
        self.0.archive()
    }

    async fn ping(&self) -> Result<()> {
        self.0.ping().await
    }

    async fn close(&self) {
        self.0.close().await;
    }
}

#[async_trait]
impl Sender for Intercepted<Box<dyn Sender>> {
    fn max_message_bytes(&self) -> Option<usize> {
        self.0.max_message_bytes()
    }

    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        self.1.send(&*self.0, batch).await
    }
}

#[async_trait]
impl Subscription for Intercepted<Box<dyn Subscription>> {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        self.1.receive(&*self.0, demand).await
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.0.acknowledge(batch).await
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        self.1.retry(&*self.0, batch).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        self.1.bury(&*self.0, batch).await
    }

    async fn release(&self, batch: &[Receipt]) {
        self.1.release(&*self.0, batch).await;
    }

    async fn extend(&self, unfinished: &[Receipt]) -> Result<()> {
        self.0.extend(unfinished).await
    }

    fn set_blocked_keys(&self, keys: &[BlockedKey]) {
        self.0.set_blocked_keys(keys);
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
