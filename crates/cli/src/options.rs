//! Options that several commands share.

use clap::Args;
use ferrybus::{Order, Topic};

pub const DEFAULT_BROKER: &str = "sqlite://ferrybus.db";

#[derive(Args)]
pub struct TopicOptions {
    /// The topic's name
    pub topic: String,
    /// The topic keeps order per key
    #[arg(long)]
    pub ordered: bool,
}

impl TopicOptions {
    pub fn topic(&self) -> Topic {
        Topic::new(&self.topic, if self.ordered { Order::PerKey } else { Order::None })
    }
}
