//! The connection that publishes and declares, which reconnects when it is next needed.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_support::lock;
use futures_util::future::join_all;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn failed(cause: lapin::Error) -> Error {
    let lapin::ErrorKind::ProtocolError(refusal) = cause.kind() else {
        return Error::new(ErrorKind::Unavailable, format!("RabbitMQ: {cause}"));
    };
    let text = refusal.get_message().as_str();
    let kind = match refusal.get_id() {
        403 | 530 => ErrorKind::Denied,
        // A queue whose node is down gives this code too.
        404 if text.contains("no queue") || text.contains("no exchange") => ErrorKind::NotFound,
        406 if text.contains("message size") => ErrorKind::TooLarge,
        406 if text.contains("inequivalent") => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("RabbitMQ: {text}"))
}

pub(crate) struct Publication<'a> {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub body: &'a [u8],
    pub properties: Result<BasicProperties>,
}

impl<'a> Publication<'a> {
    pub fn to_queue(queue: &str, body: &'a [u8], properties: Result<BasicProperties>) -> Self {
        Self { exchange: ShortString::default(), routing_key: queue.into(), body, properties }
    }
}

pub(crate) struct Link {
    uri: AMQPUri,
    properties: ConnectionProperties,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// Channels in confirm mode that no batch is using.
    idle: Mutex<Vec<Channel>>,
}

impl Link {
    pub fn new(
        url: &BrokerUrl,
        heartbeat: Duration,
        client_properties: Vec<(String, String)>,
    ) -> Result<Self> {
        // The parser's own message may repeat the password.
        let mut uri: AMQPUri = url.without_options()?.parse().map_err(|_| {
            errors::bad_url(
                "the address must be `[USER:PASSWORD@]HOST[:PORT][/VHOST]`, percent-encoded",
            )
        })?;
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat = Some(heartbeat.as_secs() as u16);
        uri.query.connection_timeout = Some(CONNECT_TIMEOUT.as_millis() as u64);
        let mut properties = ConnectionProperties::default();
        for (name, value) in client_properties {
            let name = ShortString::try_new(name)
                .map_err(|cause| Error::new(ErrorKind::Config, cause.to_string()))?;
            properties = properties.with_client_property(name, value.into());
        }
        Ok(Self { uri, properties, connection: Default::default(), idle: Mutex::default() })
    }

    pub fn server(&self) -> String {
        format!("{}:{}", self.uri.authority.host, self.uri.authority.port)
    }

    /// A new connection, for the caller alone.
    pub async fn connect(&self) -> Result<Connection> {
        let connecting = Connection::connect_uri(self.uri.clone(), self.properties.clone());
        let result = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
            Ok(result) => result.map_err(failed),
            Err(_) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("no answer within {CONNECT_TIMEOUT:?}"),
            )),
        };
        result.map_err(|error| {
            error.context(format_args!("cannot connect to RabbitMQ at {}", self.server()))
        })
    }

    /// A new channel on the shared connection. Dropping it closes it.
    pub async fn channel(&self) -> Result<Channel> {
        let mut current = self.connection.lock().await;
        let connection = match current.as_ref().filter(|connection| connection.status().connected())
        {
            Some(connection) => connection.clone(),
            None => current.insert(Arc::new(self.connect().await?)).clone(),
        };
        drop(current);
        connection.create_channel().await.map_err(failed)
    }

    pub async fn close(&self) {
        lock(&self.idle).clear();
        if let Some(connection) = self.connection.lock().await.take() {
            // It is as closed if this fails.
            let _ = connection.close(200, "closed".into()).await;
        }
    }

    async fn confirming_channel(&self) -> Result<Channel> {
        if let Some(channel) = std::iter::from_fn(|| lock(&self.idle).pop())
            .find(|channel| channel.status().connected())
        {
            return Ok(channel);
        }
        let channel = self.channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await.map_err(failed)?;
        Ok(channel)
    }

    /// Publishes in order, and waits for the confirms. `unroutable` gives the result for a routing
    /// key that reached no queue.
    ///
    /// A batch has its channel to itself, because lapin attaches a returned message to whichever
    /// confirm completes next.
    pub async fn publish(
        &self,
        batch: Vec<Publication<'_>>,
        unroutable: impl Fn(&str) -> Result<()>,
    ) -> Vec<Result<()>> {
        let channel = match self.confirming_channel().await {
            Ok(channel) => channel,
            Err(error) => return vec![Err(error); batch.len()],
        };
        let routing_keys: Vec<ShortString> =
            batch.iter().map(|entry| entry.routing_key.clone()).collect();
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        // Each future queues its frames when it is first polled, and those polls come in order.
        let written = join_all(batch.into_iter().map(
            |Publication { exchange, routing_key, body, properties }| {
                let channel = &channel;
                async move {
                    channel
                        .basic_publish(exchange, routing_key, options, body, properties?)
                        .await
                        .map_err(failed)
                }
            },
        ));
        let (mut results, mut returned) = (Vec::with_capacity(routing_keys.len()), HashSet::new());
        for confirm in written.await {
            let confirmation = match confirm {
                Ok(confirm) => confirm.await.map_err(failed),
                Err(error) => Err(error),
            };
            results.push(confirmation.and_then(|confirmation: Confirmation| {
                let stored = confirmation.is_ack();
                returned.extend(
                    confirmation.take_message().map(|message| message.delivery.routing_key),
                );
                stored.then_some(()).ok_or_else(|| {
                    Error::new(
                        ErrorKind::Unavailable,
                        "RabbitMQ refused the message; a queue may be full",
                    )
                })
            }));
        }
        // A channel that broke may have taken a return with it, so no confirm on it can be trusted.
        if !channel.status().connected()
            && let Some(error) = results.iter().find_map(|result| result.clone().err())
        {
            return vec![Err(error); results.len()];
        }
        lock(&self.idle).push(channel);
        for (result, key) in
            results.iter_mut().zip(&routing_keys).filter(|(_, key)| returned.contains(*key))
        {
            *result = result.clone().and_then(|()| unroutable(key.as_str()));
        }
        results
    }

    /// Publishes straight to queues, which must exist.
    pub async fn enqueue(&self, batch: Vec<Publication<'_>>) -> Vec<Result<()>> {
        self.publish(batch, |queue| {
            Err(Error::new(ErrorKind::NotFound, format!("queue `{queue}` does not exist")))
        })
        .await
    }
}
