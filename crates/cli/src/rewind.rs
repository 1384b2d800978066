//! `ferrybus rewind`

use std::io;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use clap::Args;
use ferrybus::Bus;

use crate::details::time;
use crate::query::moment;
use crate::status::write_table;
use crate::stderr::say;
use crate::terminal::confirm;

#[derive(Args)]
pub struct Options {
    /// The topic's name
    topic: String,
    /// The group's name
    #[arg(long)]
    group: String,
    /// An age such as 2h, a date in UTC, or an RFC 3339 time
    #[arg(long, value_name = "WHEN")]
    to: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(bus: &Bus, Options { topic, group, to, yes }: Options) -> Result<()> {
    let now = SystemTime::now();
    let to = moment(&to, now)?.max(SystemTime::UNIX_EPOCH);
    ensure!(to <= now, "that time is in the future, and a rewind never skips messages");
    // Any other broker refuses, and there is nothing to ask about.
    if !yes && bus.capabilities().retains_history {
        bus.find_topic(&topic, Some(&group)).await?;
        confirm(&format!("have group `{group}` handle `{topic}` again from {}", time(to)))?;
    }
    bus.rewind(&topic, &group, to).await?;
    say!("rewound group `{group}` on topic `{topic}` to {}", time(to));
    write_table(bus, &[format!("{topic}/{group}")], false, io::stdout()).await
}
