//! What an operator asks of a group, and does to it.

use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{Counts, GroupRecords, Provision, check_name, unix_millis};
use ferrybus_core::{Error, ErrorKind, Order, Result, Topic};
use futures_util::FutureExt;

use crate::Bus;
use crate::bus::no_records;
use crate::support::within;
use crate::telemetry::report_counts;

/// The group record that pauses a group. Its value is when that began, in milliseconds since 1970.
pub(crate) const PAUSE_RECORD: &str = "paused";
/// On some brokers, a write that overlaps ours can undo it within this time.
const OVERLAP: Duration = Duration::from_millis(300);
const MOST_WRITES: usize = 5;

/// How a group is doing on one topic. A figure is `None` where the broker cannot tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStatus {
    /// Its backlog and its dead letters.
    pub counts: Counts,
    /// When its oldest unfinished message was published.
    pub oldest: Option<SystemTime>,
    /// How many of its instances are running.
    pub instances: Option<u64>,
    /// Whether it has been [paused](Bus::pause_group).
    pub is_paused: Option<bool>,
}

pub(crate) fn check_names(topic: &str, group: &str) -> Result<()> {
    check_name("topic", topic).and(check_name("group", group))
}

/// A figure that this broker lacks, or keeps from this user, is unknown. Any other failure is an error.
fn if_known<T>(result: Result<T>) -> Result<Option<T>> {
    use ErrorKind::{Config, Denied, NotFound, Unsupported};
    match result {
        Err(error) if matches!(error.kind(), Config | Denied | NotFound | Unsupported) => Ok(None),
        result => result.map(Some),
    }
}

impl Bus {
    /// Every group in the namespace, as a topic and a group, sorted.
    pub async fn groups(&self) -> Result<Vec<(String, String)>> {
        let mut groups = within(self.timeout, self.shared.adapter.groups()).await?;
        groups.sort();
        Ok(groups)
    }

    /// An existing topic, with the ordering that it was created with. A topic that someone else made
    /// may not say. The resources of `group` then decide, and otherwise it counts as unordered.
    ///
    /// # Errors
    /// `NotFound` if the topic or the group does not exist. Nothing is created.
    pub async fn find_topic(&self, name: &str, group: Option<&str>) -> Result<Topic> {
        let verify = async |order| {
            let (topic, adapter) = (Topic::new(name, order), &self.shared.adapter);
            match group {
                Some(group) => self.prepare(&topic, group, Provision::Verify).await?,
                None => {
                    topic.validate()?;
                    within(self.timeout, adapter.provision_topic(&topic, Provision::Verify)).await?
                }
            }
            Ok::<_, Error>(topic)
        };
        match verify(Order::None).await {
            Err(error) if error.kind() == ErrorKind::OrderMismatch => verify(Order::PerKey).await,
            // A group has other resources on an ordered topic, and a user may have rights to those alone.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Denied) => {
                verify(Order::PerKey).await.or(Err(error))
            }
            found => found,
        }
    }

    /// Asks the broker for a group's backlog and its number of dead letters, and sets their gauges.
    ///
    /// # Errors
    /// `NotFound` if the group does not exist on this topic.
    pub async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        check_names(topic, group)?;
        let counts = within(self.timeout, self.shared.adapter.counts(topic, group)).await?;
        report_counts(self.capabilities().system, topic, group, counts);
        Ok(counts)
    }

    /// A group's [`counts`](Self::counts), the age of its backlog, its instances and its pause. It
    /// takes no message, and changes nothing.
    ///
    /// # Errors
    /// `NotFound` if the group does not exist on this topic.
    pub async fn group_status(&self, topic: &str, group: &str) -> Result<GroupStatus> {
        let (counts, adapter) = (self.counts(topic, group).await?, &self.shared.adapter);
        let oldest = async {
            if counts.backlog == Some(0) {
                return Ok(None);
            }
            Ok(if_known(self.peek(topic, group, 1).await)?
                .and_then(|it| it.first()?.published_at()))
        };
        let (oldest, instances, is_paused) = tokio::try_join!(
            oldest,
            within(self.timeout, adapter.instances(topic, group)).map(if_known),
            self.is_paused(topic, group).map(if_known),
        )?;
        Ok(GroupStatus { counts, oldest, instances: instances.flatten(), is_paused })
    }

    fn records(&self, topic: &str, group: &str) -> Result<Box<dyn GroupRecords>> {
        check_names(topic, group)?;
        self.shared.adapter.records(topic, group).ok_or_else(no_records)
    }

    async fn is_paused(&self, topic: &str, group: &str) -> Result<bool> {
        let records = self.records(topic, group)?;
        Ok(within(self.timeout, records.read()).await?.contains_key(PAUSE_RECORD))
    }

    /// Pauses every instance of a group that reads this topic, on all of that instance's topics,
    /// until [`resume_group`](Self::resume_group). Returns whether that was a change.
    ///
    /// The pause is stored in the broker, so it also holds for instances that start later. A running
    /// instance looks at one of its topics every 5 s, and lets its running handlers finish.
    ///
    /// # Errors
    /// `NotFound` if the group or its records are missing, and `Denied` without the right to write them.
    pub async fn pause_group(&self, topic: &str, group: &str) -> Result<bool> {
        self.set_group_paused(topic, group, true).await
    }

    /// Undoes [`pause_group`](Self::pause_group) on this topic, and fails as that does. Returns
    /// whether that was a change.
    pub async fn resume_group(&self, topic: &str, group: &str) -> Result<bool> {
        self.set_group_paused(topic, group, false).await
    }

    async fn set_group_paused(&self, topic: &str, group: &str, is_paused: bool) -> Result<bool> {
        let records = self.records(topic, group)?;
        let since = is_paused.then(|| unix_millis(self.shared.adapter.now()).to_string());
        let change = [(PAUSE_RECORD.to_owned(), since)].into();
        for writes in 0..=MOST_WRITES {
            if self.is_paused(topic, group).await? == is_paused {
                return Ok(writes > 0);
            }
            within(self.timeout, records.write(&change)).await?;
            tokio::time::sleep(OVERLAP).await;
        }
        Err(Error::new(
            ErrorKind::Conflict,
            "other writes to the group's records keep undoing this one",
        ))
    }

    /// Makes a stopped group read a log again, from the first message that the broker stored at or
    /// after `time`. It never skips a message: a partition that is further back stays where it is.
    ///
    /// # Errors
    /// - `Unsupported`: the broker is no [log](ferrybus_core::adapter::Capabilities::retains_history).
    /// - `Conflict`: an instance of the group is running. A paused one counts too.
    /// - `NotFound`: the group does not exist on this topic.
    pub async fn rewind(&self, topic: &str, group: &str, time: SystemTime) -> Result<()> {
        check_names(topic, group)?;
        let broker = self.capabilities();
        if !broker.retains_history {
            let text = format!(
                "{} deletes a message once it is handled, so only a log such as Kafka or Kinesis can be rewound",
                broker.system
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        within(self.timeout, self.shared.adapter.rewind(topic, group, time)).await
    }
}
