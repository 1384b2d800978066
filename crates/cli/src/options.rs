//! Options that several commands share.

use clap::Args;
use ferrybus::{Bus, ErrorKind, Order, Topic};

#[derive(Args)]
pub struct TopicOptions {
    /// The topic's name
    pub topic: String,
    /// The topic keeps order per key; needed only for a new topic, or one that ferrybus did not make
    #[arg(long)]
    pub ordered: bool,
}

impl TopicOptions {
    pub fn declared(&self) -> Topic {
        Topic::new(&self.topic, if self.ordered { Order::PerKey } else { Order::None })
    }

    /// The topic with the ordering that it has, and whether it or the group is still to be created.
    pub async fn find(&self, bus: &Bus, group: Option<&str>) -> ferrybus::Result<(Topic, bool)> {
        let look = async |group| match bus.find_topic(&self.topic, group).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // Using the topic may take fewer rights than looking at it.
            Err(error) if error.kind() == ErrorKind::Denied => Ok(Some(self.declared())),
            found => found.map(Some),
        };
        let found = look(group).await?;
        let is_new = found.is_none();
        let found = if is_new && group.is_some() { look(None).await? } else { found };
        Ok((found.filter(|_| !self.ordered).unwrap_or_else(|| self.declared()), is_new))
    }
}
