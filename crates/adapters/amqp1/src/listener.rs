//! A temporary subscription. Artemis ends it with its link, and Service Bus once it has been idle.

use std::sync::Arc;

use fe2o3_amqp::types::messaging::Source;
use fe2o3_amqp::types::primitives::Symbol;
use ferrybus_core::adapter::{Listener, async_trait};
use ferrybus_core::{Message, Result, Topic};
use tokio::sync::Notify;

use crate::admin::{Admin, Entity, TEMPORARY};
use crate::client::Amqp1;
use crate::link_receiver::{LinkReceiver, parse_handle};

const CREDIT: usize = 256;

pub(crate) struct AmqpListener {
    link: LinkReceiver,
    arrived: Arc<Notify>,
    admin: Arc<dyn Admin>,
    created: Option<Entity>,
}

impl AmqpListener {
    pub async fn open(amqp: &Amqp1, topic: &Topic) -> Result<Self> {
        amqp.provision.check_temporary("a subscription")?;
        let (admin, topic) = (amqp.admin.clone(), topic.name().to_owned());
        let (source, created) = if amqp.peer.is_service_bus() {
            let group = format!("{TEMPORARY}{:016x}", fastrand::u64(..));
            let subscription = Entity::Subscription { topic, group };
            admin.create(&subscription, false).await?;
            (Source::builder().address(admin.address(&subscription)), Some(subscription))
        } else {
            // Artemis gives such a link a queue of its own, and so takes nothing from a group's.
            let source = Source::builder().address(admin.address(&Entity::Topic(topic)));
            (source.capabilities(vec![Symbol::from("topic")]), None)
        };
        let receiver = amqp.peer.receiver(source.build(), Default::default()).await;
        if let (Err(_), Some(subscription)) = (&receiver, &created) {
            // If this fails too, it goes once it has been idle.
            let _ = admin.delete(subscription).await;
        }
        let arrived = Arc::<Notify>::default();
        Ok(Self {
            link: LinkReceiver::start(receiver?, arrived.clone(), None),
            arrived,
            admin,
            created,
        })
    }
}

#[async_trait]
impl Listener for AmqpListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        loop {
            self.link.check()?;
            let taken = self.link.take(CREDIT, CREDIT, None);
            if !taken.is_empty() {
                self.link
                    .accept(&Vec::from_iter(taken.iter().map(|it| parse_handle(&it.handle).1)));
                // A replay is for its group alone.
                let live = taken.into_iter().filter(|one| one.envelope.target.is_none());
                return Ok(live.map(|one| one.envelope.message).collect());
            }
            self.arrived.notified().await;
        }
    }

    async fn close(&mut self) {
        self.link.close().await;
        if let Some(subscription) = &self.created
            && let Err(error) = self.admin.delete(subscription).await
        {
            tracing::debug!(%error, "a temporary subscription stays until it has been idle");
        }
    }
}
