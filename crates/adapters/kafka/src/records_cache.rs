//! The client that reads a group's records, and what it last read.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::reader::StandaloneConsumer;

pub(crate) type Values = BTreeMap<String, String>;

/// One client reads all the records of a group, for as long as anything uses them.
#[derive(Default)]
pub(crate) struct Readers(Mutex<HashMap<String, Weak<Mutex<Reading>>>>);

impl Readers {
    pub fn of_group(&self, group: &str) -> Arc<Mutex<Reading>> {
        let mut readers = self.0.lock();
        readers.retain(|_, reading| reading.strong_count() > 0);
        let reading = readers.get(group).and_then(Weak::upgrade).unwrap_or_default();
        readers.insert(group.to_owned(), Arc::downgrade(&reading));
        reading
    }
}

#[derive(Default)]
pub(crate) struct Reading {
    pub standalone: Option<StandaloneConsumer>,
    pub latest: HashMap<String, (Range<i64>, Instant, Values)>,
}
