//! Chooses a record's partition.
//!
//! Records with no key must spread evenly, or a burst of slow jobs would go to one instance. But a
//! busy producer takes a third less time if neighbours in memory share a partition. So they go round
//! the partitions in runs, which are a small part of what is waiting to be sent.

use std::ptr::{null, null_mut};

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_msg_partitioner_murmur2;

/// What is waiting goes round all the partitions at least so many times.
const ROUNDS: usize = 8;
/// The state of all topics is forgotten when there are more.
const MOST_TOPICS: usize = 10_000;

#[derive(Default)]
pub(crate) struct Partitioner(Mutex<foldhash::HashMap<String, Run>>);

struct Run {
    partition: i32,
    length: usize,
    /// How many of the topic's records were unconfirmed at its latest send.
    waiting: usize,
}

impl Run {
    /// If no partition has a leader, the record waits for one of them.
    fn next(&mut self, count: i32, has_leader: impl Fn(i32) -> bool) -> i32 {
        let longest = self.waiting / (ROUNDS * count as usize);
        if self.length >= longest || self.partition >= count || !has_leader(self.partition) {
            let after = |step| (self.partition + step) % count;
            self.partition = (1..=count).map(after).find(|it| has_leader(*it)).unwrap_or(after(1));
            self.length = 0;
        }
        self.length += 1;
        self.partition
    }
}

impl Partitioner {
    pub fn set_waiting(&self, topic: &str, waiting: usize) {
        self.with_run(topic, |run| run.waiting = waiting);
    }

    fn with_run<T>(&self, topic: &str, work: impl FnOnce(&mut Run) -> T) -> T {
        let mut runs = self.0.lock();
        if let Some(run) = runs.get_mut(topic) {
            return work(run);
        } else if runs.len() >= MOST_TOPICS {
            runs.clear();
        }
        let first = Run { partition: fastrand::i32(0..1 << 20), length: 0, waiting: 0 };
        work(runs.entry(topic.to_owned()).or_insert(first))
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
        match key {
            Some(key) => of_key(key, count),
            None => self.with_run(topic, |run| run.next(count, has_leader)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::producer::Partitioner as _;

    use super::*;

    /// Each of the six partitions' share of a burst.
    fn spread(
        partitioner: &Partitioner,
        topic: &str,
        records: usize,
        leaderless: &[i32],
    ) -> [usize; 6] {
        let (mut shares, has_leader) = ([0; 6], |partition| !leaderless.contains(&partition));
        partitioner.set_waiting(topic, records);
        (0..records)
            .for_each(|_| shares[partitioner.partition(topic, None, 6, has_leader) as usize] += 1);
        shares
    }

    #[test]
    fn a_burst_spreads_evenly_beside_and_after_a_larger_one() {
        let partitioner = Partitioner::default();
        let bulk = spread(&partitioner, "bulk", 60_100, &[]);
        assert!(bulk.iter().all(|share| (9_000..11_000).contains(share)), "{bulk:?}");
        assert_eq!(spread(&partitioner, "jobs", 12, &[]), [2; 6]);
        assert_eq!(spread(&partitioner, "bulk", 6, &[]), [1; 6]);
    }

    #[test]
    fn a_partition_with_no_leader_is_passed_over_unless_all_are_so() {
        let partitioner = Partitioner::default();
        assert_eq!(spread(&partitioner, "jobs", 10, &[3]), [2, 2, 2, 0, 2, 2]);
        assert_eq!(spread(&partitioner, "jobs", 6, &[0, 1, 2, 3, 4, 5]), [1; 6]);
    }
}
