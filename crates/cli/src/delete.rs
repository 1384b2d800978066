//! `ferrybus delete`

use anyhow::{Context, Result, ensure};
use clap::Args;
use ferrybus::Bus;
use ferrybus::adapter::{BrokerUrl, Provision, errors};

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

/// A running instance would create its group again.
async fn check_stopped(bus: &Bus, topic: &str, groups: &[String]) -> Result<()> {
    for group in groups {
        match bus.group_status(topic, group).await {
            Ok(status) if status.instances > Some(0) => Err(errors::group_running(group)),
            Err(error) if error.is_temporary() => Err(error),
            // A group that is damaged must still be deletable.
            _ => Ok(()),
        }
        .context("nothing was deleted")?;
    }
    Ok(())
}

pub async fn run(bus: &Bus, url: &str, Options { topic: name, group, yes }: Options) -> Result<()> {
    let url = BrokerUrl::parse(url)?;
    ensure!(
        url.provision() == Provision::Create,
        "the URL's `provision` option says that someone else manages this broker; remove it to delete anything"
    );
    let all = groups_of(bus, &name).await;
    // A group whose provisioning was cut short is listed, although it cannot be found whole.
    let topic = match bus.find_topic(&name, group.as_deref()).await {
        Err(_) if all.iter().flatten().any(|it| Some(it) == group.as_ref()) => {
            bus.find_topic(&name, None).await?
        }
        found => found?,
    };
    let groups = group.clone().map_or(all, |group| Ok(vec![group]))?;
    check_stopped(bus, &name, &groups).await?;
    let what = match &group {
        Some(group) => format!("group `{group}` of topic `{topic}`"),
        None => format!("topic `{topic}` and its {}", counted(groups.len(), "group")),
    };
    if !yes {
        let labels = Vec::from_iter(groups.iter().map(|group| format!("{topic}/{group}")));
        // It has said which groups it could not count.
        drop(write_table(bus, &labels, false, Log).await);
        if group.is_none() {
            say!("readers that do not use ferrybus are not listed, and would lose the topic too");
        }
        confirm(&format!("delete {what}, with every message and dead letter"))?;
        // The question may have waited for a long time.
        let is_same = group.is_some() || groups_of(bus, &name).await? == groups;
        ensure!(is_same, "the topic's groups have changed, so nothing was deleted");
        check_stopped(bus, &name, &groups).await?;
    }
    for group in &groups {
        let deleted = bus.delete_group(&topic, group).await;
        deleted.with_context(|| format!("cannot delete group `{group}`"))?;
    }
    if group.is_none() {
        bus.delete_topic(&topic).await.with_context(|| format!("cannot delete topic `{topic}`"))?;
    }
    let has_aliases = url.names().has_aliases();
    say!("deleted {what}{}", if has_aliases { ", except for what has an alias" } else { "" });
    Ok(())
}
