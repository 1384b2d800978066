use std::time::SystemTime;

use bytes::Bytes;

use crate::{Headers, attributes};

/// What a broker carries: an optional key, headers, and payload bytes.
///
/// The id and the other CloudEvents attributes are headers whose names start with `ce_`.
/// Publishing adds those that are missing. An empty key or payload is distinct from an absent one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    key: Option<Bytes>,
    headers: Headers,
    payload: Option<Bytes>,
}

impl Message {
    /// A message with this payload. [`Message::default`] has none, like a Kafka tombstone.
    pub fn new(payload: impl Into<Bytes>) -> Self {
        Self { payload: Some(payload.into()), ..Self::default() }
    }

    /// A message from all of its parts.
    pub fn from_parts(key: Option<Bytes>, headers: Headers, payload: Option<Bytes>) -> Self {
        Self { key, headers, payload }
    }

    /// Sets the key.
    #[must_use]
    pub fn with_key(mut self, key: impl Into<Bytes>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Replaces the payload.
    #[must_use]
    pub fn with_payload(mut self, payload: impl Into<Bytes>) -> Self {
        self.payload = Some(payload.into());
        self
    }

    /// Adds a header after those it has.
    #[must_use]
    pub fn with_header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.append(name, Some(value.as_ref()));
        self
    }

    /// Sets the id, in place of the UUID that publishing would make.
    #[must_use]
    pub fn with_id(self, id: &str) -> Self {
        self.with_attribute(attributes::ID, id)
    }

    /// Sets the event type, by which consumers choose a handler.
    #[must_use]
    pub fn with_type(self, event_type: &str) -> Self {
        self.with_attribute(attributes::TYPE, event_type)
    }

    /// Sets the correlation id, which every message that follows from this one will carry.
    #[must_use]
    pub fn with_correlation_id(self, id: &str) -> Self {
        self.with_attribute(attributes::CORRELATION_ID, id)
    }

    fn with_attribute(mut self, name: &str, value: &str) -> Self {
        self.headers.set(name, Some(value.as_bytes()));
        self
    }

    /// Takes the correlation id, causation id and trace context from the message that led to this
    /// one, unless it has its own. Publishing from a handler does this for you.
    #[must_use]
    pub fn caused_by(mut self, cause: &Message) -> Self {
        inherit(&mut self.headers, cause);
        self
    }

    /// The key.
    pub fn key(&self) -> Option<&Bytes> {
        self.key.as_ref()
    }

    /// The payload.
    pub fn payload(&self) -> Option<&Bytes> {
        self.payload.as_ref()
    }

    /// The payload, with an absent one read as empty.
    pub fn body(&self) -> &[u8] {
        self.payload.as_deref().unwrap_or_default()
    }

    /// The headers.
    pub fn headers(&self) -> &Headers {
        &self.headers
    }

    /// The headers, to change them.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.headers
    }

    /// The id, which survives retries and replays. A message from another client may have none.
    pub fn id(&self) -> Option<&str> {
        self.headers.get_str(attributes::ID)
    }

    /// The event type, if the publisher gave one.
    pub fn event_type(&self) -> Option<&str> {
        self.headers.get_str(attributes::TYPE).filter(|name| *name != attributes::UNTYPED)
    }

    /// The service that published it.
    pub fn source(&self) -> Option<&str> {
        self.headers.get_str(attributes::SOURCE)
    }

    /// When it was published.
    pub fn time(&self) -> Option<SystemTime> {
        self.time_in(attributes::TIME)
    }

    /// For a request: when its caller stops waiting for the reply.
    pub fn deadline(&self) -> Option<SystemTime> {
        self.time_in(attributes::DEADLINE)
    }

    fn time_in(&self, header: &str) -> Option<SystemTime> {
        self.headers.get_str(header)?.parse::<jiff::Timestamp>().ok()?.try_into().ok()
    }

    /// The id that a whole chain of messages shares: by default, that of the first one.
    pub fn correlation_id(&self) -> Option<&str> {
        self.headers.get_str(attributes::CORRELATION_ID).or_else(|| self.id())
    }

    /// The id of the message whose handler published this one.
    pub fn causation_id(&self) -> Option<&str> {
        self.headers.get_str(attributes::CAUSATION_ID)
    }

    /// The W3C `traceparent`.
    pub fn traceparent(&self) -> Option<&str> {
        attributes::trace_field(&self.headers, attributes::TRACEPARENT)
    }

    /// The bytes that count towards size limits: key, payload and headers.
    pub fn size(&self) -> usize {
        self.key.as_ref().map_or(0, Bytes::len) + self.body().len() + self.headers.as_packed().len()
    }
}

fn inherit(headers: &mut Headers, cause: &Message) {
    for (name, value) in [
        (attributes::CAUSATION_ID, cause.id()),
        (attributes::CORRELATION_ID, cause.correlation_id()),
    ] {
        if let (None, Some(value)) = (headers.get(name), value) {
            headers.append(name, Some(value.as_bytes()));
        }
    }
    if attributes::trace_field(headers, attributes::TRACEPARENT).is_some() {
        return;
    }
    if let Some(parent) = cause.traceparent() {
        attributes::set_trace(
            headers,
            parent,
            attributes::trace_field(cause.headers(), attributes::TRACESTATE).unwrap_or_default(),
        );
    }
}
