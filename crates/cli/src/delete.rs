//! `ferrybus delete`

use anyhow::{Context, Result};
use clap::Args;
use ferrybus::Bus;
use ferrybus::adapter::{BrokerUrl, errors};

use crate::status::write_table;
use crate::stderr::{Log, say};
use crate::terminal::{confirm, counted};

#[derive(Args)]
pub struct Options {
    /// The topic's name
    topic: String,
    /// Delete only this group, and not the topic with all its groups
    #[arg(long)]
    group: Option<String>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

async fn groups_of(bus: &Bus, topic: &str) -> Result<Vec<String>> {
    let all = bus.groups().await.context("cannot discover the topic's groups")?;
    Ok(all.into_iter().filter(|it| it.0 == topic).map(|(_, group)| group).collect())
}

pub async fn run(bus: &Bus, url: &str, Options { topic: name, group, yes }: Options) -> Result<()> {
    let all = groups_of(bus, &name).await;
    // A group whose provisioning was cut short is listed, although it cannot be found whole.
    let topic = match bus.find_topic(&name, group.as_deref()).await {
        Err(_) if all.iter().flatten().any(|it| Some(it) == group.as_ref()) => {
            bus.find_topic(&name, None).await?
        }
        found => found?,
    };
    let groups = group.clone().map_or(all, |group| Ok(vec![group]))?;
    for group in &groups {
        // A running instance would create the group again.
        if bus.group_status(&name, group).await.is_ok_and(|status| status.instances > Some(0)) {
            return Err(errors::group_running(group)).context("nothing was deleted");
        }
    }
    let what = match &group {
        Some(group) => format!("group `{group}` of topic `{topic}`"),
        None => format!("topic `{topic}` and its {}", counted(groups.len(), "group")),
    };
    if !yes {
        let labels = Vec::from_iter(groups.iter().map(|group| format!("{topic}/{group}")));
        // It has said which groups it could not count.
        drop(write_table(bus, &labels, false, Log).await);
        confirm(&format!("delete {what}, with every message and dead letter"))?;
    }
    for group in &groups {
        let deleted = bus.delete_group(&topic, group).await;
        deleted.with_context(|| format!("cannot delete group `{group}`"))?;
    }
    if group.is_none() {
        bus.delete_topic(&topic).await.with_context(|| format!("cannot delete topic `{topic}`"))?;
    }
    let has_aliases = BrokerUrl::parse(url)?.names().has_aliases();
    say!("deleted {what}{}", if has_aliases { ", except for what has an alias" } else { "" });
    Ok(())
}
