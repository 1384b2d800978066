use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use ferrybus_core::adapter::{Demand, Peeked};
use ferrybus_core::{DeadLetter, FailureRecord, Message};
use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct Entry {
    pub message: Message,
    pub failure: Option<Box<FailureRecord>>,
}

/// One group's copy of one topic. Entries go by their number, which rises with each arrival.
#[derive(Default)]
pub(crate) struct Queue {
    ordered: bool,
    ready: BTreeMap<u64, Entry>,
    delayed: BTreeMap<(Instant, u64), Entry>,
    /// Each with the instance that has it.
    taken: HashMap<u64, (u64, Entry)>,
    /// On an ordered topic: which instance has messages of a key, and how many.
    key_owners: HashMap<Bytes, (u64, usize)>,
    /// Keys whose messages stay here for now, each with the instance that asked for that.
    blocked: HashMap<Bytes, u64>,
    pub dead: BTreeMap<u64, DeadLetter>,
    dead_ids: HashSet<String>,
    pub records: BTreeMap<String, String>,
}

impl Queue {
    /// One whose id is there already is left out.
    pub fn add_dead_letter(&mut self, number: u64, letter: &DeadLetter) {
        if self.dead_ids.insert(letter.id().to_owned()) {
            self.dead.insert(number, letter.clone());
        }
    }

    pub fn remove_dead_letter(&mut self, number: u64) -> Option<DeadLetter> {
        self.dead.remove(&number).inspect(|letter| _ = self.dead_ids.remove(letter.id()))
    }

    pub fn new(ordered: bool) -> Self {
        Self { ordered, ..Self::default() }
    }

    pub fn push(&mut self, number: u64, message: Message) {
        self.ready.insert(number, Entry { message, failure: None });
    }

    pub fn delay(&mut self, number: u64, entry: Entry, until: Instant) {
        self.delayed.insert((until, number), entry);
    }

    pub fn unfinished(&self) -> usize {
        self.ready.len() + self.delayed.len() + self.taken.len()
    }

    pub fn peek(&self, max: usize) -> Vec<Peeked> {
        let delayed = self.delayed.iter().map(|((_, number), entry)| (number, entry));
        let taken = self.taken.iter().map(|(number, (_, entry))| (number, entry));
        let all = BTreeMap::from_iter(self.ready.iter().take(max).chain(delayed).chain(taken));
        all.values().take(max).map(|entry| Peeked::new(entry.message.clone(), None)).collect()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn take(&mut self, instance: u64, demand: &mut Demand) -> Vec<(u64, Entry)> {
        let due = self.delayed.extract_if(..=(Instant::now(), u64::MAX), |_, _| true);
        self.ready.extend(due.map(|((_, number), entry)| (number, entry)));
        let mut free = self.ready.extract_if(.., |_, entry| {
            let Some(key) = entry.message.key().filter(|_| self.ordered) else { return true };
            if self.blocked.contains_key(key) {
                return false;
            }
            let (owner, count) = self.key_owners.entry(key.clone()).or_insert((instance, 0));
            *count += usize::from(*owner == instance);
            *owner == instance
        });
        let mut found = Vec::new();
        while demand.is_open()
            && let Some((number, entry)) = free.next()
        {
            demand.take(&entry.message);
            self.taken.insert(number, (instance, entry.clone()));
            found.push((number, entry));
        }
        found
    }

    pub fn finish(&mut self, number: u64) -> Option<Entry> {
        let (_, entry) = self.taken.remove(&number)?;
        if let Some(key) = entry.message.key()
            && let Some((_, count)) = self.key_owners.get_mut(key)
        {
            *count -= 1;
            if *count == 0 {
                self.key_owners.remove(key);
            }
        }
        Some(entry)
    }

    pub fn block(&mut self, instance: u64, keys: impl IntoIterator<Item = Bytes>) {
        self.blocked.retain(|_, asker| *asker != instance);
        self.blocked.extend(keys.into_iter().map(|key| (key, instance)));
    }

    pub fn give_back(&mut self, instance: u64) {
        self.block(instance, []);
        let held = self.taken.extract_if(|_, (owner, _)| *owner == instance);
        self.ready.extend(held.map(|(number, (_, entry))| (number, entry)));
        self.key_owners.retain(|_, (owner, _)| *owner != instance);
    }
}
