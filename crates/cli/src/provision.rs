//! `ferrybus provision`.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use ferrybus::adapter::{BrokerUrl, Resource};
use ferrybus::{Bus, ErrorKind, Topic};

use crate::options::TopicOptions;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicOptions,
    /// The group's name
    #[arg(long)]
    group: String,
    /// How many partitions a new topic gets
    #[arg(long, value_name = "N", default_value_t = Topic::ordered("").partitions())]
    partitions: u16,
    /// Print what would be created, with its settings, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Options {
    fn topic(&self) -> Topic {
        self.topic.topic().with_partitions(self.partitions)
    }
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    bus.provision(&options.topic(), &options.group).await?;
    eprintln!("group `{}` is ready on topic `{}`", options.group, options.topic());
    Ok(())
}

/// It makes its own connection, since connecting to a database would create the tables.
pub async fn dry_run(url: &str, options: Options) -> Result<()> {
    BrokerUrl::parse(url)?;
    let (base, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
    let others = query.split('&').filter(|option| !option.starts_with("provision="));
    let url = format!("{base}?provision=false&{}", Vec::from_iter(others).join("&"));
    let (bus, mut plan) = match ferrybus::connect(&url).await {
        // A database with no tables is as empty as a new broker in memory.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            (ferrybus::connect("memory://").await?, vec![Resource::new("tables", "ferrybus_*")])
        }
        connected => (connected?, Vec::new()),
    };
    let missing = bus.provision_plan(&options.topic(), &options.group).await;
    bus.close().await;
    plan.extend(missing?);
    if plan.is_empty() {
        eprintln!("nothing to create");
    }
    for resource in plan {
        let settings = resource.settings().iter().map(|(name, value)| format!(" {name}={value}"));
        writeln!(std::io::stdout(), "would create {resource}{}", String::from_iter(settings))?;
    }
    Ok(())
}
