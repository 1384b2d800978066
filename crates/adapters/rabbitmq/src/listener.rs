//! An exclusive queue, which ends with its connection: a temporary subscription, or a bus's replies.

use std::time::Duration;

use ferrybus_core::adapter::{DirectReplies, Listener, ReplyHeaders, async_trait};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use lapin::Consumer;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use crate::client::RabbitMq;
use crate::connection::{Channel, Connection, Content};
use crate::errors::{failed, lost};
use crate::link::Publication;
use crate::topology::{self, Layout};
use crate::wire::{self, Overtaking};

/// A binding goes with its exchange and without a word, so it is made again this often.
const BINDING_PERIOD: Duration = Duration::from_secs(2);
const BATCH: usize = 256;
const REPLIES: &str = "ferrybus.replies--_temporary--";

pub(crate) struct ExclusiveQueue {
    name: String,
    /// Each exchange with a routing key.
    bindings: Vec<(String, String)>,
    /// An ordered topic's routing key is only the number of a shard.
    shows_route: bool,
    bound_at: Instant,
    deliveries: UnboundedReceiver<Result<Content>>,
    _consumer: Consumer,
    channel: Channel,
    connection: Connection,
}

impl ExclusiveQueue {
    async fn open(rabbit: &RabbitMq, name: String) -> Result<Self> {
        rabbit.provision.check_temporary("a queue")?;
        let connection = rabbit.link.connect().await?;
        let (channel, mut arguments) = (connection.channel().await?, FieldTable::default());
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
        channel.ask(channel.queue_declare(name.as_str().into(), exclusive, arguments)).await?;
        let (sender, deliveries) = unbounded_channel();
        channel.deliver_to(move |delivery| drop(sender.send(delivery.map(|it| it.1))));
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let (queue, tag) = (name.as_str().into(), "ferrybus".into());
        let consuming = channel.basic_consume(queue, tag, options, FieldTable::default());
        Ok(Self {
            _consumer: consuming.await.map_err(failed)?,
            bindings: Vec::new(),
            shows_route: false,
            bound_at: Instant::now(),
            name,
            deliveries,
            channel,
            connection,
        })
    }

    pub async fn on_topic(rabbit: &RabbitMq, topic: &Topic) -> Result<Self> {
        let mut keys = match topology::layout(rabbit, topic, None).await? {
            Layout::Ordered(shards) => Vec::from_iter((0..shards).map(|shard| shard.to_string())),
            Layout::Unordered => rabbit.routing.bindings(topic).map(str::to_owned).collect(),
        };
        keys.extend(keys.is_empty().then(|| "#".to_owned()));
        let exchange = rabbit.names.plain(topic.name());
        let mut queue = Self::open(rabbit, rabbit.names.temporary(topic.name())).await?;
        queue.bindings = keys.into_iter().map(|key| (exchange.clone(), key)).collect();
        queue.shows_route = !topic.is_ordered();
        queue.bind().await.map(|()| queue)
    }

    async fn bind(&mut self) -> Result<()> {
        for (exchange, key) in &self.bindings {
            let ([queue, exchange, key], (options, arguments)) =
                ([&self.name, exchange, key].map(|it| it.as_str().into()), Default::default());
            self.channel
                .ask(self.channel.queue_bind(queue, exchange, key, options, arguments))
                .await?;
        }
        self.bound_at = Instant::now();
        Ok(())
    }
}

#[async_trait]
impl Listener for ExclusiveQueue {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let (due, mut batch) = (self.bound_at + BINDING_PERIOD, Vec::new());
        if Instant::now() >= due {
            self.bind().await?;
        } else if timeout_at(due, self.deliveries.recv_many(&mut batch, BATCH)).await == Ok(0) {
            return Err(lost());
        }
        let read = |content: Result<Content>| {
            let content = content?;
            let route = content.route().filter(|_| self.shows_route);
            // Any client can send what cannot be read, so that must not end the consumer.
            let properties =
                content.properties().map_err(|it| it.with_kind(ErrorKind::Unavailable));
            Ok(wire::read(&properties?, route, content.body()))
        };
        batch.into_iter().map(read).collect()
    }

    async fn close(&mut self) {
        // The broker deletes it a moment after the connection, and a publish could reach it meanwhile.
        let _ = self.channel.queue_delete(self.name.as_str().into(), Default::default()).await;
        self.connection.close().await;
    }
}

#[async_trait]
impl DirectReplies for RabbitMq {
    fn headers(&self) -> ReplyHeaders {
        ReplyHeaders { address: wire::REPLY_TO, correlation: wire::CORRELATION_ID }
    }

    async fn open(&self) -> Result<(String, Box<dyn Listener>)> {
        let name = self.names.temporary("ferrybus.replies");
        Ok((name.clone(), Box::new(ExclusiveQueue::open(self, name).await?)))
    }

    fn check_address(&self, address: &str) -> Result<()> {
        // The broker's own names are random, and may hold `--`.
        let is_for_replies = address.starts_with("amq.") || address.contains(REPLIES);
        let problem = if address.contains('\0') || ShortString::try_new(address).is_err() {
            "`reply_to` is no queue's name"
        } else if self.names.is_alias(address) || (address.contains("--") && !is_for_replies) {
            "`reply_to` names a queue that may be a group's"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidMessage, problem))
    }

    async fn send(&self, address: &str, reply: &Message) -> Result<()> {
        let properties = wire::write(reply, Vec::new(), Overtaking::Allowed);
        let publication = Publication::to_queue(address, reply.body(), properties);
        // The broker also reports a reply as unroutable that has gone to its direct reply-to.
        self.link.publish(vec![publication], |_| Ok(())).await.into_iter().collect()
    }
}
