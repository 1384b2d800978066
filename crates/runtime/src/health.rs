use std::collections::BTreeMap;
use std::fmt;

use ferrybus_core::Error;
use tokio::sync::watch;

/// What [`Bus::health`](crate::Bus::health) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    pub(crate) problems: Vec<String>,
}

impl Health {
    /// Whether the broker answers, and every running consumer is receiving and settling messages.
    pub fn is_healthy(&self) -> bool {
        self.problems.is_empty()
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

/// What one consumer cannot do at present, and why.
pub(crate) struct ConsumerStatus {
    group: String,
    problems: watch::Sender<BTreeMap<&'static str, String>>,
}

impl ConsumerStatus {
    pub fn new(group: &str) -> Self {
        let joining = BTreeMap::from([(RECEIVING, "it is joining its group".to_owned())]);
        Self { group: group.to_owned(), problems: watch::Sender::new(joining) }
    }

    /// Notes how an activity went, and logs a change.
    pub fn report(&self, activity: &'static str, error: Option<&Error>) {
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
        self.problems.borrow().iter().map(describe).collect()
    }
}
