use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

use super::Slot;

/// Gives each key's messages their turn, one at a time, in the order of arrival.
pub(super) struct KeyScheduler<K> {
    /// For each key whose turn is taken: who has it, and who waits.
    lines: HashMap<K, (Slot, VecDeque<Slot>)>,
}

impl<K: Hash + Eq> KeyScheduler<K> {
    pub fn new() -> Self {
        Self { lines: HashMap::default() }
    }

    /// Adds a message. Returns whether it has the turn at once.
    pub fn admit(&mut self, key: K, slot: Slot) -> bool {
        match self.lines.entry(key) {
            Entry::Occupied(mut line) => {
                line.get_mut().1.push_back(slot);
                false
            }
            Entry::Vacant(line) => {
                line.insert((slot, VecDeque::new()));
                true
            }
        }
    }

    /// Whether any message has the key's turn.
    pub fn has(&self, key: &K) -> bool {
        self.lines.contains_key(key)
    }

    pub fn has_waiting(&self, key: &K) -> bool {
        self.lines.get(key).is_some_and(|(_, waiting)| !waiting.is_empty())
    }

    /// Takes out every message of a key but the one that has the turn.
    pub fn take_waiting(&mut self, key: &K) -> VecDeque<Slot> {
        self.lines.get_mut(key).map(|(_, waiting)| std::mem::take(waiting)).unwrap_or_default()
    }

    /// Takes a message out. If it had the turn, returns the message that has it now.
    pub fn remove(&mut self, key: K, slot: Slot) -> Option<Slot> {
        let Entry::Occupied(mut line) = self.lines.entry(key) else { return None };
        let (turn, waiting) = line.get_mut();
        if *turn != slot {
            waiting.retain(|other| *other != slot);
            return None;
        }
        let next = waiting.pop_front();
        match next {
            Some(next) => *turn = next,
            None => drop(line.remove()),
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Admit(u8),
        Finish(Index),
        Withdraw(Index),
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            5 => (0..5_u8).prop_map(Step::Admit),
            4 => any::<Index>().prop_map(Step::Finish),
            1 => any::<Index>().prop_map(Step::Withdraw),
        ];
        prop::collection::vec(step, 0..200)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn exactly_the_oldest_message_of_each_key_has_the_turn(steps in steps()) {
            let mut scheduler = KeyScheduler::new();
            let mut present: Vec<(u8, Slot)> = Vec::new();
            let mut turns = BTreeSet::new();
            for (slot, step) in steps.into_iter().enumerate() {
                let leaving = match step {
                    Step::Admit(key) => {
                        present.push((key, slot));
                        turns.extend(scheduler.admit(key, slot).then_some(slot));
                        None
                    }
                    _ if present.is_empty() => None,
                    Step::Finish(pick) => turns.iter().nth(pick.index(turns.len())).copied(),
                    Step::Withdraw(pick) => Some(pick.get(&present).1),
                };
                if let Some(place) = present.iter().position(|entry| Some(entry.1) == leaving) {
                    let (key, slot) = present.remove(place);
                    turns.remove(&slot);
                    turns.extend(scheduler.remove(key, slot));
                }
                let oldest: BTreeSet<Slot> =
                    (0..5).filter_map(|key| present.iter().find(|entry| entry.0 == key)).map(|entry| entry.1).collect();
                prop_assert_eq!(&turns, &oldest);
                prop_assert_eq!(scheduler.lines.len(), oldest.len(), "an idle key takes no memory");
            }
        }
    }
}
