//! The names and ARNs of topics and queues.

use ferrybus_core::Topic;
use ferrybus_support::hashed_name;

use crate::Sqs;

pub(crate) const FIFO: &str = ".fifo";
const MOST_BYTES: usize = 80 - FIFO.len();

/// An SNS topic or a queue.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Place {
    pub name: String,
    pub account: Option<String>,
    /// Someone else made it, and its settings are theirs.
    pub is_alias: bool,
}

impl Place {
    pub fn is_fifo(&self) -> bool {
        self.name.ends_with(FIFO)
    }
}

pub(crate) struct GroupPlaces {
    pub main: Place,
    /// Never FIFO, where one borrowed message would hide the rest of its key.
    pub dead: Place,
    pub trials: Place,
}

impl Sqs {
    /// By its exact name, or its ARN.
    pub(crate) fn their_place(&self, name: &str) -> Place {
        let (name, account) = match Vec::from_iter(name.split(':'))[..] {
            ["arn", _, _, _, owner, name] => (name, Some(owner.to_owned())),
            _ => (name, self.clients.account.clone()),
        };
        Place { name: name.to_owned(), account, is_alias: true }
    }

    fn place(&self, name: String, is_fifo: bool) -> Place {
        if self.names.is_alias(&name) {
            return self.their_place(&name);
        }
        let (account, is_alias) = (self.clients.account.clone(), false);
        let is_legal = name.len() <= MOST_BYTES && !name.contains('.');
        let name = if is_legal { name } else { hashed_name(&name, MOST_BYTES) };
        Place { name: name + if is_fifo { FIFO } else { "" }, account, is_alias }
    }

    pub(crate) fn topic_place(&self, topic: &Topic) -> Place {
        self.place(self.names.plain(topic.name()), topic.is_ordered())
    }

    pub(crate) fn group_places(&self, topic: &Topic, group: &str) -> GroupPlaces {
        let of =
            |role, is_fifo| self.place(self.names.of_group(topic.name(), group, role), is_fifo);
        let main =
            if self.fanout { of("main", topic.is_ordered()) } else { self.topic_place(topic) };
        GroupPlaces { main, dead: of("dead", false), trials: of("trials", false) }
    }

    /// `service` is `sns` or `sqs`.
    pub(crate) fn arn(&self, service: &str, place: &Place) -> String {
        let (region, account) =
            (&self.clients.region, place.account.as_deref().unwrap_or_default());
        let partitions = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov"), ("eusc-", "aws-eusc")];
        let partition = partitions.iter().find(|known| region.starts_with(known.0));
        format!(
            "arn:{}:{service}:{region}:{account}:{}",
            partition.map_or("aws", |known| known.1),
            place.name
        )
    }
}
