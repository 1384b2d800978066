//! The loop that reads and writes the group records about crashes. It is one loop, since on some
//! brokers a write can undo another that overlaps it.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::GroupRecords;
use ferrybus_core::{Error, Result};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::crashes::{Changes, CrashRecords, Note, Presence, ShortHash};
use super::engine::Engine;
use super::state::{CrashStep, Need, NoteChange};
use crate::support::within;

/// Messages wait for some of these calls, and run without the records if one takes longer.
const PATIENCE: Duration = Duration::from_secs(4);
const AFTER_A_FAILURE: Duration = Duration::from_secs(2);

pub(super) struct CrashTracker {
    engine: Arc<Engine>,
    store: Box<dyn GroupRecords>,
    presence: Presence,
    next_check_in: Option<Instant>,
    /// Changes that must reach the broker in the end, or a death that never happened would count.
    unwritten: Changes,
    /// What takes back the note of the message that is running alone.
    withdrawal: Changes,
    /// Keeps one consumer's suspect from being blamed for another's crash.
    only_isolation: Option<OwnedMutexGuard<()>>,
    has_warned: bool,
}

fn stored_form(NoteChange { fingerprint, note }: NoteChange) -> (String, Option<String>) {
    (Note::name(fingerprint), note.map(Note::value))
}

impl CrashTracker {
    /// `None` if messages die with the process anyway, or there are no records.
    pub fn new(engine: &Arc<Engine>) -> Option<Self> {
        let broker = &engine.capabilities;
        // Instances agree on this topic, in whatever order their handlers were added.
        let topic = engine.routes.topics.iter().map(|topic| topic.name()).min()?;
        let store = engine.group_records(topic).filter(|_| broker.durable)?;
        let (id, timeout) = (fastrand::u32(..), engine.settings.handler_timeout);
        Some(Self {
            engine: engine.clone(),
            store,
            presence: Presence::new(id, broker, timeout, Instant::now()),
            next_check_in: None,
            unwritten: Changes::new(),
            withdrawal: Changes::new(),
            only_isolation: None,
            has_warned: false,
        })
    }

    /// Reads the records, tells the consumer's state what they say, and renews this process's marker.
    pub async fn check_in(&mut self) {
        let checking = async {
            let mut records = within(PATIENCE, self.store.read()).await?;
            for (name, value) in self.withdrawal.iter().chain(&self.unwritten) {
                match value {
                    Some(value) => records.insert(name.clone(), value.clone()),
                    None => records.remove(name),
                };
            }
            let (engine, records) = (&self.engine, CrashRecords::parse(&records));
            let (now, wall) = (Instant::now(), engine.wall_clock());
            let mut found = self.presence.check_in(records, engine.status.is_ready(), now, wall);
            engine.update(|state| {
                state.set_clock(now, wall);
                state.learn_of_crashes(found.evidence);
            });
            // A note that looks outdated may be one that this process has just written anew.
            found.changes.retain(|name, _| !self.withdrawal.contains_key(name));
            self.write(found.changes).await.map(|()| found.next)
        };
        self.next_check_in = match checking.await {
            Ok(next) => next,
            Err(error) => {
                self.warn(&error);
                let pause = if error.is_temporary() { 1 } else { 30 } * AFTER_A_FAILURE;
                Some(Instant::now() + pause)
            }
        };
    }

    /// Runs until the consumer has `ended`, and then signs off. A write that is under way finishes
    /// first, or it could land later and stand for a death.
    pub async fn follow(mut self, ended: &CancellationToken) {
        while !ended.is_cancelled() {
            let engine = self.engine.clone();
            let waiting = ended.run_until_cancelled(engine.until(Need::CrashStep));
            match self.next_check_in {
                Some(due) if due <= Instant::now() => self.check_in().await,
                Some(due) => drop(timeout_at(due, waiting).await),
                None => drop(waiting.await),
            }
            if let Some(step) = self.engine.update(|state| state.next_crash_step(Instant::now())) {
                self.take(step, ended).await;
            }
        }
        self.sign_off().await;
    }

    async fn take(&mut self, step: CrashStep, ended: &CancellationToken) {
        match step {
            CrashStep::List(list) => {
                let value = Some(ShortHash::list_value(&list));
                let record = self.presence.place.map(|place| (ShortHash::list_name(place), value));
                let is_listed = match record {
                    Some(record) => self.write([record].into()).await.is_ok(),
                    None => false,
                };
                self.engine.update(|state| state.listed(is_listed));
            }
            CrashStep::Prepare { is_noted } => {
                let locking = self.engine.bus.shared.isolation.clone().lock_owned();
                let Some(only) = ended.run_until_cancelled(locking).await else { return };
                if is_noted {
                    // The process that wrote the note may be alive, and have taken it back since.
                    let reading = async {
                        self.flush().await?;
                        within(PATIENCE, self.store.read()).await
                    };
                    match reading.await {
                        Ok(records) => {
                            let notes = CrashRecords::parse(&records).notes;
                            self.engine.update(|state| state.learn_notes(notes));
                        }
                        Err(error) => {
                            let now = Instant::now();
                            return self.engine.update(|state| state.cannot_isolate(&error, now));
                        }
                    }
                }
                let has_begun = self.engine.update(|state| state.begin_isolation(Instant::now()));
                self.only_isolation = has_begun.then_some(only);
            }
            CrashStep::Announce { note, withdrawal } => {
                self.withdrawal = [stored_form(withdrawal)].into();
                let written = self.write([stored_form(note)].into()).await;
                self.engine.update(|state| state.announced(written, Instant::now()));
            }
            CrashStep::Record { changes, ends_isolation } => {
                if ends_isolation {
                    self.withdrawal.clear();
                }
                self.unwritten.extend(changes.into_iter().map(stored_form));
                if self.flush().await.is_err() {
                    let soon = Instant::now() + AFTER_A_FAILURE;
                    self.next_check_in = Some(self.next_check_in.map_or(soon, |it| it.min(soon)));
                }
                if ends_isolation {
                    self.only_isolation = None;
                    self.engine.update(|state| state.isolation_ended(Instant::now()));
                }
            }
        }
    }

    /// Shows that this process did not die.
    pub async fn sign_off(mut self) {
        let notes = self.engine.update(|state| state.take_note_changes());
        self.unwritten.append(&mut self.withdrawal);
        self.unwritten.extend(notes.into_iter().map(stored_form).chain(self.presence.sign_off()));
        // If it fails, the next process is careful for a while.
        let _ = self.flush().await;
    }

    async fn flush(&mut self) -> Result<()> {
        self.write(Changes::new()).await
    }

    /// Writes these changes, along with any that have failed before.
    async fn write(&mut self, changes: Changes) -> Result<()> {
        self.unwritten.retain(|name, _| !changes.contains_key(name));
        let all = Changes::from_iter(self.unwritten.clone().into_iter().chain(changes));
        if !all.is_empty() {
            within(PATIENCE, self.store.write(&all)).await?;
        }
        self.unwritten.clear();
        Ok(())
    }

    /// Health already shows a broker that is down.
    fn warn(&mut self, error: &Error) {
        if !error.is_temporary() && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                group = self.engine.group,
                %error,
                "the group's records cannot be used, so a message that crashes the process will not be found",
            );
        }
    }
}
