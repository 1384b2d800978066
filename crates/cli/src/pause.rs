//! `ferrybus pause` and `ferrybus resume`

use anyhow::{Context, Result, ensure};
use clap::Args;
use ferrybus::Bus;

use crate::stderr::say;

#[derive(Args)]
pub struct Options {
    /// One of the group's topics; needed only where groups cannot be discovered
    topic: Option<String>,
    /// The group's name
    #[arg(long)]
    group: String,
}

/// Pauses or resumes the group on each of its topics. Returns those, and whether anything changed.
pub async fn set_paused(
    bus: &Bus,
    named: Option<&str>,
    group: &str,
    is_paused: bool,
) -> Result<(Vec<String>, bool)> {
    let mut topics = Vec::from_iter(named.map(str::to_owned));
    let all = match bus.groups().await {
        Err(error) if named.is_some() && !error.is_temporary() => {
            say!(
                "note: the group's other topics cannot be listed, so they are left as they are; \
                 an instance is paused while any of its topics is, and looks at one every 5 s"
            );
            Vec::new()
        }
        all => all.context("cannot discover the group's topics; name one")?,
    };
    let others = all.into_iter().filter(|it| it.1 == group && Some(&*it.0) != named);
    topics.extend(others.map(|(topic, _)| topic));
    ensure!(!topics.is_empty(), "no group is named {group:?}; `ferrybus status` lists them");
    let mut has_changed = false;
    for topic in &topics {
        let (verb, changed) = match is_paused {
            true => ("pause", bus.pause_group(topic, group).await),
            false => ("resume", bus.resume_group(topic, group).await),
        };
        has_changed |= changed.with_context(|| format!("cannot {verb} `{topic}/{group}`"))?;
    }
    Ok((topics, has_changed))
}

pub async fn run(bus: &Bus, Options { topic, group }: Options, is_paused: bool) -> Result<()> {
    let (topics, has_changed) = set_paused(bus, topic.as_deref(), &group, is_paused).await?;
    let group = format!("group `{group}` on {}", topics.join(", "));
    match (is_paused, has_changed) {
        (true, true) => say!("paused {group}; its instances start no handler after about 5 s"),
        (true, false) => say!("{group} was paused already"),
        (false, true) => say!("resumed {group}; its instances go on within about 5 s"),
        (false, false) => say!("{group} was not paused"),
    }
    Ok(())
}
