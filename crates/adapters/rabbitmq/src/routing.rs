//! Routing keys and bindings for an exchange that someone else made.

use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use lapin::types::ShortString;

/// Pairs of a topic and a key.
pub(crate) struct Routing {
    bindings: Vec<(String, String)>,
    routing_keys: Vec<(String, String)>,
}

fn of_topic<'a>(pairs: &'a [(String, String)], topic: &'a Topic) -> impl Iterator<Item = &'a str> {
    pairs.iter().filter(|pair| pair.0 == topic.name()).map(|pair| pair.1.as_str())
}

fn short(key: String) -> Option<ShortString> {
    ShortString::try_new(key).ok().filter(|key| !key.as_str().contains('\0'))
}

impl Routing {
    pub fn take(url: &mut BrokerUrl) -> Result<Self> {
        let (bindings, routing_keys) = (url.take_pairs("binding")?, url.take_pairs("routing_key")?);
        if bindings.iter().chain(&routing_keys).any(|pair| short(pair.1.clone()).is_none()) {
            return Err(errors::bad_url(
                "a binding or routing key has at most 255 bytes, and no NUL",
            ));
        }
        Ok(Self { bindings, routing_keys })
    }

    /// An ordered topic needs the routing key for its partitions.
    pub fn check(&self, topic: &Topic) -> Result<()> {
        if topic.is_ordered()
            && (self.bindings(topic).next().is_some() || self.pattern(topic).is_some())
        {
            let text = format!(
                "`binding` and `routing_key` need an unordered topic, and `{topic}` is ordered"
            );
            return Err(Error::new(ErrorKind::Config, text));
        }
        Ok(())
    }

    pub fn bindings<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a str> {
        of_topic(&self.bindings, topic)
    }

    pub fn pattern<'a>(&'a self, topic: &'a Topic) -> Option<&'a str> {
        of_topic(&self.routing_keys, topic).last()
    }
}

/// Puts the message's type and key in place of `{type}` and `{key}`.
pub(crate) fn fill(pattern: &str, message: &Message) -> Result<ShortString> {
    let key = String::from_utf8_lossy(message.key().map_or(&[], |key| key));
    let parts = pattern.split("{type}").map(|part| part.replace("{key}", &key));
    short(Vec::from_iter(parts).join(message.event_type().unwrap_or_default())).ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidMessage,
            "its routing key would be over 255 bytes, or hold a NUL",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_looks_like_a_placeholder_stays_text() {
        let message = Message::new("x").with_type("{key}").with_key("{type}");
        assert_eq!(fill("a.{type}.{key}", &message).unwrap().as_str(), "a.{key}.{type}");
        assert!(fill("{key}", &message.with_key(vec![b'k'; 256])).is_err());
    }
}
