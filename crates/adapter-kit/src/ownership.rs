//! The document that says who owns each partition, and one instance's changes to it. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferrybus_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::{FailureDetector, Heartbeat, fair_share};

#[derive(Serialize, Deserialize)]
struct Member {
    beats: u64,
    timeout_ms: u64,
}

/// `docs/formats.md` has the format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ownership {
    members: BTreeMap<String, Member>,
    owners: BTreeMap<u16, String>,
}

/// What an instance owns once its change is stored.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Assignment {
    pub owned: BTreeSet<u16>,
    pub share: usize,
}

impl Ownership {
    pub fn join(&mut self, us: &str, timeout: Duration) {
        self.members
            .insert(us.to_owned(), Member { beats: 0, timeout_ms: timeout.as_millis() as u64 });
    }

    /// It fails with `Conflict` if the others have expelled us.
    pub fn beat(&mut self, us: &str) -> Result<()> {
        let expelled = || Error::new(ErrorKind::Conflict, "this instance has lost its partitions");
        self.members.get_mut(us).ok_or_else(expelled)?.beats += 1;
        Ok(())
    }

    pub fn leave(&mut self, member: &str) {
        self.members.remove(member);
        self.owners.retain(|_, owner| owner != member);
    }

    fn heartbeats(&self) -> BTreeMap<String, Heartbeat> {
        let heartbeat = |(id, member): (&String, &Member)| {
            let timeout = Duration::from_millis(member.timeout_ms);
            (id.clone(), Heartbeat { count: member.beats, timeout })
        };
        self.members.iter().map(heartbeat).collect()
    }

    pub fn expel_the_dead(&mut self, us: &str, detector: &mut FailureDetector, now: Instant) {
        detector.observe(us, &self.heartbeats(), now).iter().for_each(|dead| self.leave(dead));
    }

    /// Moves towards our share. A partition that is `in_use` stays ours, since its handlers may run.
    pub fn rebalance(
        &mut self,
        us: &str,
        topic: &str,
        count: u16,
        in_use: &BTreeSet<u16>,
    ) -> Assignment {
        let owners = Vec::from_iter(self.owners.values().map(String::as_str));
        let share = fair_share(us, topic, count.into(), &self.heartbeats(), &owners);
        self.owners.retain(|partition, _| *partition < count);
        let mut owned =
            BTreeSet::from_iter(self.owners.iter().filter(|it| it.1 == us).map(|it| *it.0));
        for partition in 0..count {
            if owned.len() > share && !in_use.contains(&partition) && owned.remove(&partition) {
                self.owners.remove(&partition);
            } else if owned.len() < share && !self.owners.contains_key(&partition) {
                self.owners.insert(partition, us.to_owned());
                owned.insert(partition);
            }
        }
        Assignment { owned, share }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(20);

    fn owned(ownership: &mut Ownership, us: &str, in_use: &[u16]) -> Vec<u16> {
        let in_use = in_use.iter().copied().collect();
        ownership.rebalance(us, "t", 4, &in_use).owned.into_iter().collect()
    }

    /// `a` owns everything, and `b` has just joined.
    fn format_1() -> Ownership {
        let json = r#"{"members":{"a":{"beats":7,"timeout_ms":20000}},"owners":{"0":"a","1":"a","2":"a","3":"a"}}"#;
        let mut ownership: Ownership = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&ownership).unwrap(), json);
        ownership.join("b", TIMEOUT);
        ownership
    }

    #[test]
    fn a_partition_moves_only_once_its_owner_has_stopped_using_it() {
        let mut ownership = format_1();
        assert_eq!(owned(&mut ownership, "a", &[0, 1, 2, 3]), [0, 1, 2, 3]);
        assert!(owned(&mut ownership, "b", &[]).is_empty());
        assert_eq!(owned(&mut ownership, "a", &[0, 1, 3]), [0, 1, 3]);
        assert_eq!(owned(&mut ownership, "b", &[]), [2]);
    }

    #[test]
    fn a_member_is_expelled_a_whole_timeout_after_its_last_beat_was_seen() {
        let (mut ownership, mut detector, start) =
            (format_1(), FailureDetector::default(), Instant::now());
        ownership.expel_the_dead("b", &mut detector, start);
        assert!(!detector.are_all_alive());
        ownership.beat("a").unwrap();
        ownership.expel_the_dead("b", &mut detector, start + TIMEOUT);
        assert!(detector.are_all_alive() && owned(&mut ownership, "b", &[]).is_empty());
        ownership.expel_the_dead("b", &mut detector, start + 2 * TIMEOUT);
        assert_eq!(owned(&mut ownership, "b", &[]), [0, 1, 2, 3]);
        assert_eq!(ownership.beat("a").unwrap_err().kind(), ErrorKind::Conflict);
    }
}
