//! `ferrybus provision`.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use ferrybus::adapter::Resource;
use ferrybus::{Bus, ErrorKind, Topic};

use crate::connect;
use crate::options::TopicOptions;
use crate::stderr::say;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicOptions,
    /// The group's name
    #[arg(long, required_unless_present = "no_group")]
    group: Option<String>,
    /// Create the topic alone, as for broadcasts or replies
    #[arg(long, conflicts_with_all = ["group", "dry_run"])]
    no_group: bool,
    /// How many partitions a new topic gets
    #[arg(long, value_name = "N", default_value_t = Topic::ordered("").partitions())]
    partitions: u16,
    /// Print what would be created, with its settings, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Options {
    async fn find(&self, bus: &Bus) -> Result<(Topic, bool)> {
        let (topic, is_new) = self.topic.find(bus, self.group.as_deref()).await?;
        Ok((topic.with_partitions(self.partitions), is_new))
    }
}

/// A mistyped name would otherwise gather messages unnoticed.
pub fn announce_group(topic: &Topic, group: &str) {
    say!(
        "created group `{group}` on topic `{topic}`; it stays until `ferrybus delete {topic} --group {group}`"
    );
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    let (topic, is_new) = options.find(bus).await?;
    let Some(group) = &options.group else {
        bus.provision_topic(&topic).await?;
        say!("topic `{topic}` is ready");
        return Ok(());
    };
    bus.provision(&topic, group).await?;
    match is_new {
        true => announce_group(&topic, group),
        false => say!("group `{group}` is ready on topic `{topic}`"),
    }
    Ok(())
}

/// It makes its own connection, since connecting to a database would create the tables.
pub async fn dry_run(url: &str, options: Options) -> Result<()> {
    connect::check_feature(url)?;
    let url = connect::without_provisioning(url)?;
    let (bus, mut plan) = match ferrybus::connect(&url).await {
        // A database with no tables is as empty as a new broker in memory.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            (ferrybus::connect("memory://").await?, vec![Resource::new("tables", "ferrybus_*")])
        }
        connected => (connected?, Vec::new()),
    };
    let planning = async {
        let group = options.group.as_deref().unwrap_or_default();
        anyhow::Ok(bus.provision_plan(&options.find(&bus).await?.0, group).await?)
    };
    let missing = planning.await;
    bus.close().await;
    plan.extend(missing?);
    if plan.is_empty() {
        say!("nothing to create");
    }
    for resource in plan {
        let settings = resource.settings().iter().map(|(name, value)| format!(" {name}={value}"));
        writeln!(std::io::stdout(), "would create {resource}{}", String::from_iter(settings))?;
    }
    Ok(())
}
