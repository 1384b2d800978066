//! Requests to a node that answers them, as the management of both brokers does.

use std::sync::{Arc, Weak};

use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::messaging::{
    AmqpValue, ApplicationProperties, Body, Message, Properties, Source,
};
use fe2o3_amqp::types::primitives::{SimpleValue, Value};
use fe2o3_amqp::{Receiver, Sender};
use ferrybus_core::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::errors::{Cause, broken, in_time};
use crate::transport::{Transport, outcome, sender_on, to_the_end, unique_name, write};

/// A pair of links that has one request at a time, so that an answer needs no matching.
struct Line {
    sender: Sender,
    receiver: Receiver,
    reply_to: String,
    transport: Weak<Transport>,
    _session: SessionHandle<()>,
}

pub(crate) struct Rpc {
    address: String,
    idle: Mutex<Vec<Line>>,
    turns: Semaphore,
}

pub(crate) struct Reply {
    properties: ApplicationProperties,
    pub body: Value,
}

impl Reply {
    pub fn property(&self, name: &str) -> Option<&SimpleValue> {
        self.properties.get(name)
    }
}

impl Rpc {
    pub fn new(address: impl Into<String>, most_lines: usize) -> Self {
        Self { address: address.into(), idle: Mutex::default(), turns: Semaphore::new(most_lines) }
    }

    async fn open(address: String, transport: Arc<Transport>) -> Result<Line> {
        let (mut session, name) = (transport.session().await?, unique_name());
        let sender = sender_on(&mut session, &address).await?;
        // Service Bus answers from the node itself, and Artemis through a temporary queue.
        let is_direct = transport.is_service_bus;
        let source = match is_direct {
            true => Source::builder().address(&address),
            false => Source::builder().dynamic(true),
        };
        let builder = Receiver::builder().name(&name).source(source.build()).target(&*name);
        let receiver =
            builder.auto_accept(true).attach(&mut session).await.map_err(Cause::into_error)?;
        let temporary = receiver.source().as_ref().and_then(|source| source.address.clone());
        let reply_to = temporary.filter(|_| !is_direct).unwrap_or(name);
        Ok(Line {
            sender,
            receiver,
            reply_to,
            transport: Arc::downgrade(&transport),
            _session: session,
        })
    }

    pub async fn call(
        &self,
        transport: &Arc<Transport>,
        properties: &[(&str, &str)],
        body: Value,
    ) -> Result<Reply> {
        in_time(async {
            let _turn = self.turns.acquire().await.map_err(broken)?;
            let kept = {
                let mut idle = self.idle.lock();
                idle.retain(|line| line.transport.as_ptr() == Arc::as_ptr(transport));
                idle.pop()
            };
            // A line that fails, or whose call is dropped, is not kept.
            let mut line = match kept {
                Some(line) => line,
                None => to_the_end(Self::open(self.address.clone(), transport.clone())).await?,
            };
            let properties =
                properties.iter().map(|(name, text)| ((*name).to_owned(), (*text).into()));
            let request = Message::builder()
                .properties(
                    Properties::builder()
                        .message_id(unique_name())
                        .reply_to(&*line.reply_to)
                        .build(),
                )
                .application_properties(ApplicationProperties(properties.collect()))
                .value(body)
                .build();
            let answer = write(&mut line.sender, request).await.map_err(Cause::into_error)?;
            // The outcome never comes if the connection ends first.
            let reply = tokio::select! {
                reply = line.receiver.recv::<Body<Value>>() => reply.map_err(Cause::into_error)?,
                Err(refusal) = async { outcome(answer.await) } => return Err(refusal),
            };
            self.idle.lock().push(line);
            let Message { application_properties, body, .. } = reply.into_message();
            let body = if let Body::Value(AmqpValue(value)) = body { value } else { Value::Null };
            Ok(Reply { properties: application_properties.unwrap_or_default(), body })
        })
        .await
    }
}
