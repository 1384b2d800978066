//! Which of an archive's dead letters belong to a bus. Several brokers may share one archive.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferrybus_core::adapter::{Archive, ArchivedQueue, DeadLetterStore};
use ferrybus_core::{Error, ErrorKind, Result};

use super::{DeadLetters, FOREIGN_LABEL, InArchive, Purpose};
use crate::Bus;
use crate::support::within;

/// What may end a name, and comes from `Adapter::broker_detail`.
const DETAILS: [&str; 2] = [",account=", ",schema="];

impl Bus {
    /// Each queue that has dead letters of this bus's broker in an archive. If the archive has none
    /// at all, it returns those of other brokers, which this bus can read but cannot replay or discard.
    pub async fn archived_dead_letters(&self, archive: &Bus) -> Result<Vec<DeadLetters>> {
        let (all, name) =
            (archive.archived_queues().await?, self.name_in_archives(Purpose::Read).await?);
        let is_ours = |queue: &ArchivedQueue| {
            name.as_ref()
                .zip(queue.broker.as_ref())
                .is_none_or(|(own, other)| may_be_same(own, other))
        };
        let is_visiting = !all.iter().any(is_ours);
        let shown = all.iter().filter(|queue| is_visiting || is_ours(queue));
        let open = |label: &String| {
            let queue = match label.strip_prefix(FOREIGN_LABEL) {
                Some(name) => self.foreign_dead_letters(name),
                None => {
                    label.split_once('/').map(|(topic, group)| self.dead_letters(topic, group))?
                }
            };
            let archive = Some(InArchive { bus: archive.clone(), is_visiting });
            Some(DeadLetters { archive, ..queue })
        };
        Ok(BTreeSet::from_iter(shown.map(|queue| &queue.label))
            .into_iter()
            .filter_map(open)
            .collect())
    }

    /// Reading must work while the broker is down, so it does without the detail then.
    async fn name_in_archives(&self, purpose: Purpose) -> Result<Option<String>> {
        let Some(name) = self.shared.adapter.broker_name() else { return Ok(None) };
        // A name that the user has made up, or copied from the archive, is complete.
        if !name.contains("://") || without_detail(name) != name {
            return Ok(Some(name.to_owned()));
        }
        let detail = match within(self.timeout, self.shared.adapter.broker_detail()).await {
            Err(_) if purpose == Purpose::Read => None,
            asked => asked.map_err(|error| {
                error.context("cannot identify the broker; give it a `broker_name`")
            })?,
        };
        Ok(Some(detail.map_or(name.to_owned(), |detail| format!("{name},{detail}"))))
    }

    fn as_archive(&self) -> Result<&dyn Archive> {
        let unfit =
            || Error::new(ErrorKind::Config, "an archive must be `sqlite://` or `postgres://`");
        self.shared.adapter.archive().ok_or_else(unfit)
    }

    async fn archived_queues(&self) -> Result<Vec<ArchivedQueue>> {
        within(self.timeout, self.as_archive()?.queues()).await
    }
}

impl DeadLetters {
    /// Those of its dead letters that were [moved](Self::archive) to this SQLite or PostgreSQL
    /// database. Replays still go to the broker, and only those that came from it can be replayed.
    pub fn in_archive(self, archive: &Bus) -> Self {
        Self { archive: Some(InArchive { bus: archive.clone(), is_visiting: false }), ..self }
    }

    /// Reading needs no broker. A change may ask it for its account or schema, and a replay publishes to it.
    pub(super) async fn archived_store(
        &self,
        archive: &InArchive,
        purpose: Purpose,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        let label = self.to_string();
        let mut stored = archive.bus.archived_queues().await?;
        stored.retain(|queue| queue.label == label);
        let is_visiting = archive.is_visiting && purpose == Purpose::Read;
        let own = self.bus.name_in_archives(purpose).await?.filter(|_| !is_visiting);
        let broker = choose_broker(&stored, own.as_deref(), purpose)
            .map_err(|error| error.context(format_args!("`{label}` in the archive")))?;
        let origin = match purpose {
            Purpose::Replay => Some(self.broker_store().await?),
            _ => None,
        };
        Ok(archive.bus.as_archive()?.store(&ArchivedQueue::new(&label, broker), origin))
    }
}

fn without_detail(name: &str) -> &str {
    DETAILS.iter().find_map(|start| name.split_once(start)).map_or(name, |parts| parts.0)
}

/// A name that was made with no connection lacks the detail.
fn may_be_same(a: &str, b: &str) -> bool {
    a == b || without_detail(a) == b || without_detail(b) == a
}

/// `stored` are the archive's queues with the wanted label.
fn choose_broker<'a>(
    stored: &'a [ArchivedQueue],
    own: Option<&'a str>,
    purpose: Purpose,
) -> Result<Option<&'a str>> {
    let names = Vec::from_iter(stored.iter().filter_map(|queue| queue.broker.as_deref()));
    let refusal = |text: &str| {
        let text = format!("its dead letters came from {}; {text}", names.join(" and "));
        Error::new(ErrorKind::Config, text)
    };
    let is_anyones = own.is_none() && purpose != Purpose::Replay;
    let fits = |name: &&str| is_anyones || own.is_some_and(|own| may_be_same(own, name));
    match Vec::from_iter(names.iter().copied().filter(fits))[..] {
        _ if purpose == Purpose::Add || own.is_some_and(|own| names.contains(&own)) => {
            return Ok(own);
        }
        [] => {}
        [only] => return Ok(Some(only)),
        _ => {
            return Err(refusal(
                "choose one by giving its URL as the broker, with its name as `broker_name`",
            ));
        }
    }
    if !stored.is_empty() && stored.iter().all(|queue| queue.broker.is_some()) {
        let error = refusal(&format!(
            "none came from {}. If it is the same broker, add that name to its URL as `broker_name`",
            own.unwrap_or("this broker")
        ));
        if purpose != Purpose::Read {
            return Err(error);
        }
        tracing::warn!("the archive has this queue, but {error}");
    }
    Ok(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_accounts_behind_one_url_stay_apart() {
        let [live, test, third] = ["sqs://r,account=1", "sqs://r,account=2", "sqs://r,account=3"];
        let stored = [live, test].map(|name| ArchivedQueue::new("t/g", Some(name)));
        let choose = |count, own, purpose| choose_broker(&stored[..count], Some(own), purpose).ok();
        assert_eq!(choose(2, test, Purpose::Replay), Some(Some(test)));
        assert_eq!(choose(2, third, Purpose::Replay), None);
        assert_eq!(choose(1, "sqs://r", Purpose::Read), Some(Some(live)));
        assert_eq!(choose(2, "sqs://r", Purpose::Discard), None);
    }
}
