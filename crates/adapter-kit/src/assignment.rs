//! Which instances are alive, and how many partitions each should own. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ferrybus_core::adapter::stable_hash;

/// An instance is alive while its count keeps changing. So no two clocks are ever compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// It rises with each beat.
    pub count: u64,
    /// How long it may stand still before the instance counts as dead.
    pub timeout: Duration,
}

struct Observation {
    heartbeat: Heartbeat,
    since: Instant,
    has_changed: bool,
}

/// Watches the heartbeats of a group's other instances.
#[derive(Default)]
pub struct FailureDetector {
    others: HashMap<String, Observation>,
}

impl FailureDetector {
    /// Takes the members as they have just been read, and returns those that have been silent too long.
    ///
    /// Remove one only with a write that fails if it has beaten since the read.
    pub fn observe(
        &mut self,
        us: &str,
        members: &BTreeMap<String, Heartbeat>,
        now: Instant,
    ) -> Vec<String> {
        self.others.retain(|id, _| members.contains_key(id));
        for (id, &heartbeat) in members.iter().filter(|member| member.0 != us) {
            let first = Observation { heartbeat, since: now, has_changed: false };
            let seen = self.others.entry(id.clone()).or_insert(first);
            if seen.heartbeat != heartbeat {
                *seen = Observation { heartbeat, since: now, has_changed: true };
            }
        }
        let silent = self.others.iter().filter(|(_, it)| now - it.since >= it.heartbeat.timeout);
        silent.map(|(id, _)| id.clone()).collect()
    }

    /// Whether each of the others has been seen to beat. Until then, one may be dead with partitions.
    pub fn are_all_alive(&self) -> bool {
        self.others.values().all(|other| other.has_changed)
    }
}

/// How many of `partitions` we should own. `owners` names a member once for each that it owns now.
///
/// Members that read the same state get shares that add up, and odd partitions stay where they are.
/// `topic` spreads the odd ones of different topics over the members.
pub fn fair_share(
    us: &str,
    topic: &str,
    partitions: usize,
    members: &BTreeMap<String, Heartbeat>,
    owners: &[&str],
) -> usize {
    let rank = |id: &str| {
        let owned = owners.iter().filter(|owner| **owner == id).count();
        (Reverse(owned), stable_hash(id.as_bytes().iter().chain(topic.as_bytes())))
    };
    let (ours, count) = (rank(us), members.len().max(1));
    let ahead = members.keys().filter(|id| rank(id) < ours).count();
    partitions / count + usize::from(ahead < partitions % count)
}
