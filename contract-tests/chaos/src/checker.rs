//! Judges a run by its journal and its dead letters. It uses nothing of ferrybus.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::journal::{Entry, Name};

/// The messages that are offered this soon after a fault count towards the recovery.
const JUST_AFTER_SECS: f64 = 1.0;

#[derive(Default)]
pub struct Checker {
    confirmed: HashSet<Name>,
    /// When each was first handled or condemned.
    finished: HashMap<Name, f64>,
    condemned: HashSet<Name>,
    /// The highest place that each ordered key has reached.
    reached: HashMap<u32, u32>,
    must_recover: Vec<Name>,
    fault_ended: Option<f64>,
    /// When the first message after the fault was offered.
    resumed: Option<f64>,
    duplicates: usize,
    reordered: usize,
    pub troubles: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Verdict {
    /// Those that were confirmed as published.
    pub messages: usize,
    /// Of those, the ones that were neither handled nor found among the dead letters.
    pub lost: usize,
    /// Those that first finished after a later one of their key.
    pub reordered: usize,
    /// Calls of a handler for a message that had finished before.
    pub duplicates: usize,
    pub dead_lettered: usize,
    /// Dead letters that no handler had asked for.
    pub dead_by_mistake: usize,
    /// From the fault's end until all that was offered by then, and just after, had finished.
    pub recovery_secs: f64,
}

impl Checker {
    pub fn take(&mut self, time: f64, entry: Entry) {
        match entry {
            Entry::Offered(names) => {
                self.resumed = self.resumed.or(self.fault_ended.map(|_| time));
                if self.resumed.is_none_or(|resumed| time <= resumed + JUST_AFTER_SECS) {
                    self.must_recover.extend(names);
                }
            }
            Entry::Confirmed(names) => self.confirmed.extend(names),
            Entry::Handled(name) => self.finish(time, name),
            Entry::Condemned(name) => {
                self.condemned.insert(name);
                self.finish(time, name);
            }
            Entry::Trouble(words) => drop(self.troubles.insert(words)),
            Entry::FaultEnded => self.fault_ended = Some(time),
        }
    }

    fn finish(&mut self, time: f64, name @ Name(is_ordered, key, place): Name) {
        if self.finished.contains_key(&name) {
            self.duplicates += 1;
            return;
        }
        self.finished.insert(name, time);
        if is_ordered {
            let reached = self.reached.entry(key).or_default();
            self.reordered += usize::from(place < *reached);
            *reached = place.max(*reached);
        }
    }

    /// How many messages are confirmed, and how many have finished.
    pub fn progress(&self) -> (usize, usize) {
        (self.confirmed.len(), self.finished.len())
    }

    pub fn is_just_after_fault(&self) -> bool {
        self.must_recover.len() >= self.confirmed.len()
    }

    pub fn verdict(&self, dead: &HashSet<Name>) -> Verdict {
        let is_handled = |name| self.finished.contains_key(name) && !self.condemned.contains(name);
        let last = self.must_recover.iter().filter_map(|name| self.finished.get(name)).copied();
        Verdict {
            messages: self.confirmed.len(),
            lost: self
                .confirmed
                .iter()
                .filter(|name| !is_handled(name) && !dead.contains(name))
                .count(),
            reordered: self.reordered,
            duplicates: self.duplicates,
            dead_lettered: dead.len(),
            dead_by_mistake: dead.difference(&self.condemned).count(),
            recovery_secs: ((last.fold(0.0, f64::max) - self.fault_ended.unwrap_or(0.0)).max(0.0)
                * 10.0)
                .ceil()
                / 10.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_no_reordering_and_a_missing_dead_letter_is_a_loss() {
        let [a, b, c, d] = [0, 1, 2, 3].map(|place| Name(true, 7, place));
        let mut checker = Checker::default();
        let entries = [
            Entry::Offered(vec![a, b, c, d]),
            Entry::Confirmed(vec![a, b, c, d]),
            Entry::Handled(a),
            Entry::Handled(b),
            Entry::FaultEnded,
            Entry::Handled(a),
            Entry::Condemned(c),
        ];
        (0..).zip(entries).for_each(|(second, entry)| checker.take(f64::from(second), entry));
        let Verdict { lost, reordered, duplicates, dead_by_mistake, recovery_secs, .. } =
            checker.verdict(&[d].into());
        assert_eq!(
            (lost, reordered, duplicates, dead_by_mistake, recovery_secs),
            (1, 0, 1, 1, 2.0)
        );
    }
}
