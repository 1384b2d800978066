//! Chooses a record's partition.
//!
//! Records with no key must spread evenly, or a burst of slow jobs would go to one instance. But a
//! busy producer takes a third less time if neighbours in memory share a partition. So they go round
//! the partitions in runs, which are a small part of what is waiting to be sent.

use std::collections::HashMap;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_msg_partitioner_murmur2;

use crate::reports::Unreported;

/// What is waiting goes round all the partitions at least so many times.
const ROUNDS: usize = 8;
/// The state of all topics is forgotten when there are more.
const MOST_TOPICS: usize = 10_000;

pub(crate) struct Partitioner {
    unreported: Arc<Unreported>,
    runs: Mutex<HashMap<String, Run, foldhash::fast::RandomState>>,
}

#[derive(Clone, Copy)]
struct Run {
    partition: i32,
    left: usize,
}

impl Run {
    /// If no partition has a leader, the record waits for one of them.
    fn next(
        &mut self,
        count: i32,
        waiting: impl Fn() -> usize,
        has_leader: impl Fn(i32) -> bool,
    ) -> i32 {
        if self.left == 0 || self.partition >= count || !has_leader(self.partition) {
            let mut candidates = (1..=count).map(|step| (self.partition + step) % count);
            let partition =
                candidates.find(|it| has_leader(*it)).unwrap_or((self.partition + 1) % count);
            *self = Self { partition, left: 1.max(waiting() / (ROUNDS * count as usize)) };
        }
        self.left -= 1;
        self.partition
    }
}

impl Partitioner {
    pub fn new(unreported: Arc<Unreported>) -> Self {
        Self { unreported, runs: Mutex::default() }
    }
}

/// It is the partition that Kafka's Java client would choose.
#[allow(unsafe_code)]
fn of_key(key: &[u8], count: i32) -> i32 {
    // SAFETY: it reads only the key.
    unsafe {
        rd_kafka_msg_partitioner_murmur2(
            null(),
            key.as_ptr().cast(),
            key.len(),
            count,
            null_mut(),
            null_mut(),
        )
    }
}

impl rdkafka::producer::Partitioner for Partitioner {
    fn partition(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        count: i32,
        has_leader: impl Fn(i32) -> bool,
    ) -> i32 {
        if let Some(key) = key {
            return of_key(key, count);
        }
        let (mut runs, waiting) = (self.runs.lock(), || self.unreported.count());
        if let Some(run) = runs.get_mut(topic) {
            return run.next(count, waiting, has_leader);
        } else if runs.len() >= MOST_TOPICS {
            runs.clear();
        }
        let first = Run { partition: fastrand::i32(0..count), left: 0 };
        runs.entry(topic.to_owned()).or_insert(first).next(count, waiting, has_leader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(records: usize, has_leader: impl Fn(i32) -> bool) -> [usize; 6] {
        let (mut run, mut shares) = (Run { partition: 2, left: 0 }, [0; 6]);
        (0..records).for_each(|_| shares[run.next(6, || records, &has_leader) as usize] += 1);
        shares
    }

    #[test]
    fn a_burst_of_any_size_spreads_evenly() {
        assert_eq!(spread(6, |_| true), [1; 6]);
        assert!(spread(10_000, |_| true).iter().all(|share| (1600..1700).contains(share)));
    }

    #[test]
    fn a_partition_with_no_leader_is_passed_over_unless_all_are_so() {
        assert_eq!(spread(10, |partition| partition != 3), [2, 2, 2, 0, 2, 2]);
        assert_eq!(spread(6, |_| false), [1; 6]);
    }
}
