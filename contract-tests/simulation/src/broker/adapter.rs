use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus::adapter::{
    Acknowledgement, Adapter, BlockedKey, Burial, CRASH_RECORD_PREFIX, Capabilities,
    DeadLetterStore, Delays, Delivery, Demand, GroupRecords, Provision, Receipt, Retry, Sender,
    Subscribe, Subscription, async_trait,
};
use ferrybus::{Error, ErrorKind, Message, Result, Topic};

use super::{Broker, BrokerState, CEILING, Process, SILENCE};
use crate::scenario::{Plant, Profile};
use crate::trace::{Event, Name, Trace};

/// The wall clock starts at this many seconds after 1970.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

#[derive(Clone)]
pub struct SimulatedAdapter {
    pub broker: Arc<Broker>,
    pub process: Arc<Process>,
    pub trace: Arc<Trace>,
}

fn name_of(message: &Message) -> Name {
    serde_json::from_slice(message.body()).expect("every payload is a name")
}

fn unused<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Config, "the simulation has no operator"))
}

fn expelled() -> Error {
    Error::new(ErrorKind::Unavailable, "the delivery is no longer this instance's")
}

impl SimulatedAdapter {
    async fn call<T>(&self, effect: impl FnOnce(&mut BrokerState) -> Result<T>) -> Result<T> {
        let weather = self.broker.look(|state| state.weather);
        self.process.call(weather, || self.broker.change(effect)).await
    }

    /// One call, with a result for each entry.
    async fn call_for_each<T>(
        &self,
        batch: &[T],
        effect: impl Fn(&mut BrokerState, &T) -> Result<()>,
    ) -> Vec<Result<()>> {
        let results = self.call(|state| Ok(batch.iter().map(|it| effect(state, it)).collect()));
        results.await.unwrap_or_else(|error| vec![Err(error); batch.len()])
    }
}

#[async_trait]
impl Adapter for SimulatedAdapter {
    fn capabilities(&self) -> Capabilities {
        let (profile, plant) = self.broker.look(|state| (state.profile, state.plant));
        let mut it = Capabilities::new("simulated");
        (it.max_message_bytes, it.max_batch_messages, it.sends_in_flight) = (2000, 8, 3);
        it.counts_deliveries = profile != Profile::Log;
        match profile {
            Profile::Log => it.acknowledgement = Acknowledgement::Cumulative,
            Profile::PushQueue => it.max_hold = Some(CEILING),
            Profile::VisibilityQueue => {
                (it.lease, it.keeps_batch_order) = (Some(SILENCE * 3 / 4), false)
            }
        }
        if profile != Profile::VisibilityQueue && plant != Some(Plant::NoDelays) {
            it.delays = Delays::UpTo(Duration::from_secs(4));
        }
        it
    }

    fn now(&self) -> SystemTime {
        UNIX_EPOCH + EPOCH + self.trace.elapsed() + self.process.skew
    }

    async fn provision_topic(&self, _: &Topic, _: Provision) -> Result<()> {
        self.ping().await
    }

    async fn provision_group(&self, _: &Topic, _: &str, _: Provision) -> Result<()> {
        Ok(())
    }

    async fn delete_group(&self, _: &Topic, _: &str) -> Result<()> {
        unused()
    }

    async fn delete_topic(&self, _: &Topic) -> Result<()> {
        unused()
    }

    async fn sender(&self, _: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(self.clone()))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let join = |state: &mut BrokerState| Ok(state.join(self.process.clone(), request));
        // If the answer is lost, dropping the instance is what ends its membership.
        let weather = self.broker.look(|state| state.weather);
        let joining = || Ok(Instance { member: self.broker.change(join)?, adapter: self.clone() });
        Ok(Box::new(self.process.call(weather, joining).await?))
    }

    fn records(&self, topic: &str, _: &str) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(Records { adapter: self.clone(), prefix: format!("{topic}/") }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        unused()
    }

    async fn dead_letters(&self, _: &str, _: &str) -> Result<Arc<dyn DeadLetterStore>> {
        unused()
    }

    async fn ping(&self) -> Result<()> {
        self.call(|_| Ok(())).await
    }
}

#[async_trait]
impl Sender for SimulatedAdapter {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let store = |state: &mut BrokerState, message: &Message| {
            self.trace.add(Event::Stored(name_of(message)));
            state.store(name_of(message), message.clone(), None, Duration::ZERO);
            Ok(())
        };
        self.call_for_each(batch, store).await
    }
}

struct Records {
    adapter: SimulatedAdapter,
    prefix: String,
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let ours = |(name, value): (&String, &String)| {
            Some((name.strip_prefix(&self.prefix)?.to_owned(), value.clone()))
        };
        self.adapter.call(|state| Ok(state.records.iter().filter_map(ours).collect())).await
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let write = |state: &mut BrokerState| {
            self.adapter.trace.add(Event::Recorded {
                process: self.adapter.process.id,
                changes: changes.clone(),
            });
            for (name, value) in changes {
                assert!(
                    name.len() <= 48
                        && value.as_ref().is_none_or(|it| (1..=48).contains(&it.len()))
                );
                let value = match state.plant {
                    Some(Plant::NoCrashRecords) if name.starts_with(CRASH_RECORD_PREFIX) => None,
                    Some(Plant::ForgedNotes) if name.starts_with("crash-note") => {
                        value.as_ref().map(|_| format!("3-1-1-0-0-0-{}", EPOCH.as_secs()))
                    }
                    _ => value.clone(),
                };
                match value {
                    Some(value) => state.records.insert(format!("{}{name}", self.prefix), value),
                    None => state.records.remove(&format!("{}{name}", self.prefix)),
                };
            }
            Ok(())
        };
        self.adapter.call(write).await
    }
}

struct Instance {
    adapter: SimulatedAdapter,
    member: u64,
}

#[async_trait]
impl Subscription for Instance {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        let SimulatedAdapter { broker, process, .. } = &self.adapter;
        loop {
            process.alive().await;
            let changed = broker.changed.notified();
            let (deliveries, weather) =
                broker.look(|state| (state.take(self.member, demand), state.weather));
            if !deliveries.is_empty() {
                broker.change(|_| ());
                process.travel(weather).await;
                return Ok(deliveries);
            }
            changed.await;
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        let finish = |state: &mut BrokerState, receipt: &Receipt| {
            state.finish(*receipt);
            Ok(())
        };
        self.adapter.call_for_each(batch, finish).await
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let store = |state: &mut BrokerState, retry: &Retry| {
            if !state.has_member(self.member) {
                return Err(expelled());
            }
            let delay =
                if state.plant == Some(Plant::NoDelays) { Duration::ZERO } else { retry.delay };
            let is_lost = state.plant == Some(Plant::AckBeforeStore) && fastrand::u8(..8) == 0;
            // A repeat of one that was stored finds its delivery finished.
            if state.finish(retry.receipt) && !is_lost {
                let failure = ferrybus::FailureRecord::decode(&retry.failure.encode(usize::MAX))?;
                state.store(name_of(&retry.message), retry.message.clone(), Some(failure), delay);
            }
            Ok(())
        };
        self.adapter.call_for_each(batch, store).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let store = |state: &mut BrokerState, Burial { receipt, letter, .. }: &Burial| {
            if !state.has_member(self.member) {
                return Err(expelled());
            } else if state.finish(*receipt) {
                let (process, name) = (self.adapter.process.id, name_of(letter.message()));
                let (kind, attempts) =
                    (letter.failure().kind().as_str(), letter.failure().attempts());
                self.adapter.trace.add(Event::DeadLettered { process, name, kind, attempts });
            }
            Ok(())
        };
        self.adapter.call_for_each(batch, store).await
    }

    async fn release(&self, batch: &[Receipt]) {
        let release = |state: &mut BrokerState, receipt: &Receipt| {
            state.release(*receipt);
            Ok(())
        };
        self.adapter.call_for_each(batch, release).await;
    }

    async fn extend(&self, _: &[Receipt]) -> Result<()> {
        let renew = |state: &mut BrokerState| {
            state.renew(self.member);
            state.has_member(self.member).then_some(()).ok_or_else(expelled)
        };
        self.adapter.call(renew).await
    }

    fn set_blocked_keys(&self, keys: &[BlockedKey]) {
        self.adapter.broker.change(|state| state.set_blocked(self.member, keys));
    }

    async fn close(&self) {
        let leave = |state: &mut BrokerState| {
            state.leave(self.member);
            Ok(())
        };
        let _ = self.adapter.call(leave).await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.adapter.broker.change(|state| state.abandon(self.member));
    }
}
