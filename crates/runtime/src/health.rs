use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrybus_core::Error;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

/// How long health shows a loss: long enough for a probe to see it, and then the instance is ready again.
const LOSS_SHOWN_FOR: Duration = Duration::from_secs(60);

/// What [`Bus::health`](crate::Bus::health) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    pub(crate) problems: Vec<String>,
    pub(crate) is_ready: bool,
}

impl Health {
    /// Whether the broker answers, and every running consumer is receiving and settling messages.
    /// None may be paused, have a key that has been blocked for a minute, be isolating a message, or
    /// have found any lost in the last minute. No relay to this bus may have a stuck row.
    pub fn is_healthy(&self) -> bool {
        self.problems.is_empty()
    }

    /// As [`is_healthy`](Self::is_healthy), but for a readiness probe. A pause, a blocked key, a
    /// broadcast's gap or a message in isolation does not count, since the process can still serve its requests.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// What is wrong, in words.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_healthy() {
            f.write_str("healthy")
        } else {
            f.write_str(&self.problems.join("; "))
        }
    }
}

/// The activity that [`ConsumerStatus::is_ready`] looks at.
pub(crate) const RECEIVING: &str = "receive messages";

/// Something that keeps messages waiting, although the consumer works.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    PausedByCaller,
    PausedByOperator,
    Outage,
    Unavailable,
    Decoding,
    BlockedKeys,
    Suspects,
}

/// What one consumer cannot do at present, and why.
pub(crate) struct ConsumerStatus {
    group: String,
    problems: watch::Sender<BTreeMap<&'static str, String>>,
    has_been_ready: AtomicBool,
    /// Recent losses, each with when it was found.
    losses: Mutex<Vec<(Instant, String)>>,
    /// A broadcast consumer's latest gap. It is routine, so it does not count against readiness.
    gap: Mutex<Option<(Instant, String)>>,
    /// Each text goes on from "group `NAME`".
    conditions: Mutex<BTreeMap<Condition, Vec<String>>>,
}

impl ConsumerStatus {
    pub fn new(group: &str) -> Self {
        let joining = BTreeMap::from([(RECEIVING, "it is joining its group".to_owned())]);
        Self {
            group: group.to_owned(),
            problems: watch::Sender::new(joining),
            has_been_ready: AtomicBool::new(false),
            losses: Mutex::default(),
            gap: Mutex::default(),
            conditions: Mutex::default(),
        }
    }

    /// Notes how an activity went, and logs a change.
    pub fn report(&self, activity: &'static str, error: Option<&Error>) {
        if activity == RECEIVING && error.is_none() {
            self.has_been_ready.store(true, Ordering::Relaxed);
        }
        let problem = error.map(ToString::to_string);
        let changed = self.problems.send_if_modified(|problems| match &problem {
            Some(problem) => problems.insert(activity, problem.clone()).as_ref() != Some(problem),
            None => problems.remove(activity).is_some(),
        });
        match problem {
            Some(problem) if changed => {
                tracing::warn!(group = self.group, problem, "cannot {activity}")
            }
            None if changed => tracing::info!(group = self.group, "can {activity}"),
            _ => {}
        }
    }

    /// Logs messages that the group will never get, and shows them for a while.
    pub fn report_loss(&self, topic: &str, count: Option<u64>, cause: &str) {
        let lost = match count {
            Some(1) => "lost 1 message".to_owned(),
            Some(count) => format!("lost {count} messages"),
            None => "may have lost messages".to_owned(),
        };
        let text = format!("group `{}` {lost} of topic `{topic}`: {cause}", self.group);
        tracing::error!(group = self.group, topic, count, "{text}");
        let mut losses = self.losses.lock();
        losses.retain(|(found, _)| found.elapsed() < LOSS_SHOWN_FOR);
        losses.push((Instant::now(), text));
    }

    pub fn report_gap(&self, text: String) {
        tracing::warn!(group = self.group, "a broadcast consumer {text}");
        *self.gap.lock() = Some((Instant::now(), text));
    }

    /// Replaces what is shown of a condition, and returns the texts that are new.
    pub fn show(&self, condition: Condition, mut texts: Vec<String>) -> Vec<String> {
        let before = self.conditions.lock().insert(condition, texts.clone()).unwrap_or_default();
        texts.retain(|text| !before.contains(text));
        texts
    }

    /// A consumer that has stopped keeps nothing waiting.
    pub fn stopped(&self) {
        self.conditions.lock().clear();
    }

    pub fn has_been_ready(&self) -> bool {
        self.has_been_ready.load(Ordering::Relaxed)
    }

    /// Forgets the problems of a subscription that has ended.
    pub fn resubscribing(&self) {
        self.problems.send_modify(|problems| problems.retain(|activity, _| *activity == RECEIVING));
    }

    pub fn is_ready(&self) -> bool {
        !self.problems.borrow().contains_key(RECEIVING)
    }

    pub async fn ready(&self) {
        // The sender is `self`, so the wait cannot fail.
        let _ =
            self.problems.subscribe().wait_for(|problems| !problems.contains_key(RECEIVING)).await;
    }

    pub fn problems(&self) -> Vec<String> {
        let describe = |(activity, why)| format!("group `{}` cannot {activity}: {why}", self.group);
        let losses = self.losses.lock();
        let recent = losses.iter().filter(|(found, _)| found.elapsed() < LOSS_SHOWN_FOR);
        let mut all = Vec::from_iter(self.problems.borrow().iter().map(describe));
        all.extend(recent.map(|(_, text)| text.clone()));
        all
    }

    pub fn conditions(&self) -> Vec<String> {
        let (conditions, gap) = (self.conditions.lock(), self.gap.lock());
        let gap = gap.iter().filter(|(found, _)| found.elapsed() < LOSS_SHOWN_FOR).map(|it| &it.1);
        conditions
            .values()
            .flatten()
            .chain(gap)
            .map(|it| format!("group `{}` {it}", self.group))
            .collect()
    }
}
