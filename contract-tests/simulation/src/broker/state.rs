//! What the broker holds, and who may have it.
//!
//! A log gives each partition to one instance. A push queue does that for the ordered topic. A queue
//! with visibility timeouts gives a key to whoever has some of its messages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferrybus::adapter::{
    BlockedKey, Delivery, Demand, Lease, LeaseState, Receipt, Signal, Subscribe,
};
use ferrybus::{Error, ErrorKind, FailureRecord, Message};
use tokio::time::Instant;

use super::network::Weather;
use super::{CEILING, Process, SILENCE};
use crate::scenario::{Plant, Profile, Scenario};
use crate::trace::{Name, ProcessId};

/// How long a log's acknowledgements stay in the process before they are committed.
const COMMIT_AFTER: Duration = Duration::from_millis(300);

type MemberId = u64;

#[derive(Clone)]
struct Stored {
    name: Name,
    message: Message,
    failure: Option<FailureRecord>,
    visible_at: Instant,
    deliveries: u32,
    holder: Option<Holder>,
}

#[derive(Clone)]
struct Holder {
    member: MemberId,
    since: Instant,
    /// When an acknowledgement that is still in the process will reach the broker.
    commit_at: Option<Instant>,
    is_released: bool,
}

struct Member {
    process: Arc<Process>,
    request: Subscribe,
    /// For what belongs to no partition.
    lease: Lease,
    /// When the broker gives up on it, unless it hears from it.
    expires: Option<Instant>,
    blocked: Vec<BlockedKey>,
}

struct Assignment {
    member: MemberId,
    lease: Lease,
    /// Since when it has been revoked.
    revoked: Option<Instant>,
}

pub struct BrokerState {
    pub profile: Profile,
    pub plant: Option<Plant>,
    pub weather: Weather,
    pub records: BTreeMap<String, String>,
    /// By their position.
    messages: BTreeMap<u64, Stored>,
    members: BTreeMap<MemberId, Member>,
    partitions: Vec<Option<Assignment>>,
    /// It turns the assignment of partitions.
    generation: usize,
    numbers_used: u64,
}

impl BrokerState {
    pub fn new(scenario: &Scenario) -> Self {
        let &Scenario { profile, plant, longest_latency, failing_calls, .. } = scenario;
        let partitions = if profile == Profile::VisibilityQueue { 0 } else { scenario.partitions };
        Self {
            profile,
            plant,
            weather: Weather { longest_latency, failing_calls },
            records: BTreeMap::new(),
            messages: BTreeMap::new(),
            members: BTreeMap::new(),
            partitions: (0..partitions).map(|_| None).collect(),
            generation: 0,
            numbers_used: 0,
        }
    }

    fn next_number(&mut self) -> u64 {
        self.numbers_used += 1;
        self.numbers_used
    }

    fn partition_of(&self, name: Name) -> Option<usize> {
        let is_partitioned = name.key.is_some() || self.profile == Profile::Log;
        let spread = name.key.map_or(name.number as usize, usize::from);
        spread.checked_rem(self.partitions.len()).filter(|_| is_partitioned)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Name> {
        self.messages.values().map(|stored| stored.name)
    }

    pub fn store(
        &mut self,
        name: Name,
        message: Message,
        failure: Option<FailureRecord>,
        delay: Duration,
    ) {
        let (position, visible_at) = (self.next_number(), Instant::now() + delay);
        let stored = Stored { name, message, failure, visible_at, deliveries: 0, holder: None };
        self.messages.insert(position, stored);
    }

    pub fn join(&mut self, process: Arc<Process>, request: Subscribe) -> MemberId {
        let (id, lease) = (self.next_number(), request.monitor.lease());
        let expires = (self.profile == Profile::VisibilityQueue).then(|| Instant::now() + SILENCE);
        request.monitor.signal(Signal::Ready);
        self.members.insert(id, Member { process, request, lease, expires, blocked: Vec::new() });
        id
    }

    pub fn has_member(&self, id: MemberId) -> bool {
        self.members.contains_key(&id)
    }

    pub fn renew(&mut self, id: MemberId) {
        self.members.entry(id).and_modify(|member| member.expires = Some(Instant::now() + SILENCE));
    }

    pub fn set_blocked(&mut self, id: MemberId, keys: &[BlockedKey]) {
        let can_skip = self.profile == Profile::VisibilityQueue;
        if let Some(member) = self.members.get_mut(&id).filter(|_| can_skip) {
            member.blocked = keys.to_vec();
        }
    }

    /// A clean end, at which acknowledgements are committed.
    pub fn leave(&mut self, id: MemberId) {
        self.take_back(|_, holder| holder.member == id, true);
        self.expel(id);
    }

    fn expel(&mut self, id: MemberId) {
        let Some(member) = self.members.remove(&id) else { return };
        self.take_back(|_, holder| holder.member == id, false);
        for assignment in &mut self.partitions {
            assignment.take_if(|it| it.member == id).into_iter().for_each(|it| it.lease.lose());
        }
        member.lease.lose();
        let error = Error::new(ErrorKind::Unavailable, "the broker ended the subscription");
        member.request.monitor.signal(Signal::Failed(error));
    }

    fn take_back(&mut self, select: impl Fn(Name, &Holder) -> bool, commits: bool) {
        let is_selected = |_: &u64, it: &mut Stored| {
            it.holder.as_ref().is_some_and(|holder| select(it.name, holder))
        };
        for (mut position, mut stored) in Vec::from_iter(self.messages.extract_if(.., is_selected))
        {
            if stored.holder.take().is_some_and(|holder| commits && holder.commit_at.is_some()) {
                continue;
            } else if self.plant == Some(Plant::RequeueAtTheBack) {
                position = self.next_number();
            }
            self.messages.insert(position, stored);
        }
    }

    fn members_of(&self, process: ProcessId) -> Vec<MemberId> {
        let ours = self.members.iter().filter(|(_, member)| member.process.id == process);
        ours.map(|(id, _)| *id).collect()
    }

    /// The process's connections end at once.
    pub fn disconnect(&mut self, process: ProcessId) {
        self.members_of(process).into_iter().for_each(|id| self.expel(id));
    }

    /// The process has died, or cannot be heard for this long.
    pub fn fall_silent(&mut self, process: ProcessId, length: Option<Duration>) {
        match (self.profile, length) {
            (Profile::PushQueue, None) => self.disconnect(process),
            (Profile::VisibilityQueue, _) => {}
            (_, Some(length)) if length < SILENCE => {}
            _ => self.members_of(process).into_iter().for_each(|id| self.abandon(id)),
        }
    }

    /// The member will not be heard from again.
    pub fn abandon(&mut self, id: MemberId) {
        self.members
            .entry(id)
            .and_modify(|it| _ = it.expires.get_or_insert(Instant::now() + SILENCE));
    }

    pub fn rebalance(&mut self) {
        self.generation += 1;
        self.partitions.iter_mut().flatten().for_each(|it| it.revoke(Instant::now()));
    }

    /// Stores a second copy of an unfinished message.
    pub fn duplicate(&mut self) {
        if let Some(stored) = fastrand::choice(self.messages.values()).cloned() {
            self.store(
                stored.name,
                stored.message,
                stored.failure,
                stored.visible_at - Instant::now(),
            );
        }
    }

    pub fn take(&mut self, id: MemberId, mut demand: Demand) -> Vec<Delivery> {
        let (now, mut deliveries) = (Instant::now(), Vec::new());
        let Some(member) = self.members.get(&id).filter(|it| it.process.is_connected()) else {
            return deliveries;
        };
        let of_others = self
            .messages
            .values()
            .filter(|it| it.holder.as_ref().is_some_and(|it| it.member != id));
        let mut closed_keys = BTreeSet::from_iter(of_others.filter_map(|stored| stored.name.key));
        let is_blocked =
            |message: &Message| member.blocked.iter().any(|it| Some(&it.key) == message.key());
        let mut chosen = Vec::new();
        for (position, stored) in self.messages.iter().filter(|(_, it)| it.holder.is_none()) {
            let lease = match self.partition_of(stored.name) {
                None => Some(&member.lease),
                Some(partition) => self.partitions[partition]
                    .as_ref()
                    .filter(|it| it.member == id)
                    .map(|it| &it.lease),
            };
            let is_free = stored.visible_at <= now
                && stored
                    .name
                    .key
                    .is_none_or(|key| !closed_keys.contains(&key) && !is_blocked(&stored.message));
            match lease.filter(|lease| is_free && lease.state() == LeaseState::Held) {
                _ if !demand.is_open() => break,
                Some(lease) => {
                    demand.take(&stored.message);
                    chosen.push((*position, lease.clone()));
                }
                None => closed_keys.extend(stored.name.key),
            }
        }
        for (position, lease) in chosen {
            let Some(stored) = self.messages.get_mut(&position) else { continue };
            // A receipt of an earlier delivery must not settle this one.
            let receipt = Receipt::new(u64::from(stored.deliveries), position);
            let topic = usize::from(stored.name.key.is_some());
            let mut delivery = Delivery::new(receipt, lease, topic, stored.message.clone());
            delivery.failure = stored.failure.clone().map(Box::new);
            delivery.redeliveries =
                if self.profile == Profile::Log { 0 } else { stored.deliveries };
            delivery.position = (self.profile != Profile::PushQueue).then_some(position);
            stored.deliveries += 1;
            stored.holder =
                Some(Holder { member: id, since: now, commit_at: None, is_released: false });
            deliveries.push(delivery);
        }
        deliveries
    }

    fn holder(&mut self, receipt: Receipt) -> Option<&mut Holder> {
        let stored = self.messages.get_mut(&receipt.position())?;
        stored.holder.as_mut().filter(|_| u64::from(stored.deliveries) == receipt.source() + 1)
    }

    /// Returns whether the delivery was still unsettled.
    pub fn finish(&mut self, receipt: Receipt) -> bool {
        let delay = if self.profile == Profile::Log { COMMIT_AFTER } else { Duration::ZERO };
        let holder = self.holder(receipt).filter(|holder| holder.commit_at.is_none());
        holder.map(|holder| holder.commit_at = Some(Instant::now() + delay)).is_some()
    }

    pub fn release(&mut self, receipt: Receipt) {
        self.holder(receipt).into_iter().for_each(|holder| holder.is_released = true);
    }

    /// Does whatever is due, or follows from the last change.
    pub fn advance(&mut self, now: Instant) {
        let members = &self.members;
        let can_commit = |holder: &Holder| {
            holder.commit_at.is_some_and(|at| at <= now)
                && members[&holder.member].process.is_connected()
        };
        self.messages.retain(|_, stored| !stored.holder.as_ref().is_some_and(can_commit));
        let holders = self.messages.values().filter_map(|stored| stored.holder.as_ref());
        let over_ceiling =
            holders.filter(|it| self.profile == Profile::PushQueue && it.since + CEILING <= now);
        let silent = self.members.iter().filter(|(_, it)| it.expires.is_some_and(|at| at <= now));
        let gone =
            Vec::from_iter(over_ceiling.map(|it| it.member).chain(silent.map(|(id, _)| *id)));
        gone.into_iter().for_each(|id| self.expel(id));
        (0..self.partitions.len()).for_each(|partition| self.assign(partition, now));
    }

    fn assign(&mut self, partition: usize, now: Instant) {
        let turn = (partition + self.generation).checked_rem(self.members.len());
        let Some(wanted) = turn.and_then(|turn| self.members.keys().nth(turn).copied()) else {
            return;
        };
        if let Some(current) = &mut self.partitions[partition] {
            if current.member != wanted {
                current.revoke(now);
            }
            let (Some(revoked), member) = (current.revoked, current.member) else { return };
            let ours = |stored: &&Stored| self.partition_of(stored.name) == Some(partition);
            let holders = self.messages.values().filter(ours).filter_map(|it| it.holder.as_ref());
            let is_busy =
                { holders }.any(|holder| !holder.is_released && holder.commit_at.is_none());
            let (owner, is_early) =
                (&self.members[&member], self.plant == Some(Plant::EarlyHandOver));
            let is_heard = owner.process.is_connected();
            if (is_busy || !is_heard) && !is_early && now < revoked + owner.request.shutdown_timeout
            {
                return;
            }
            let names = BTreeSet::from_iter(self.messages.values().filter(ours).map(|it| it.name));
            self.take_back(|name, _| names.contains(&name), is_heard);
            if let Some(old) = self.partitions[partition].take().filter(|_| !is_early) {
                old.lease.lose();
            }
        }
        let lease = self.members[&wanted].request.monitor.lease();
        self.partitions[partition] = Some(Assignment { member: wanted, lease, revoked: None });
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let of_message = |stored: &Stored| match &stored.holder {
            None => Some(stored.visible_at),
            Some(holder) if self.profile == Profile::PushQueue => Some(holder.since + CEILING),
            Some(holder) => holder.commit_at,
        };
        let of_partition =
            |it: &Assignment| Some(it.revoked? + self.members[&it.member].request.shutdown_timeout);
        let messages = self.messages.values().filter_map(of_message);
        let members = self.members.values().filter_map(|member| member.expires);
        let partitions = self.partitions.iter().flatten().filter_map(of_partition);
        messages.chain(members).chain(partitions).filter(|deadline| *deadline > now).min()
    }
}

impl Assignment {
    fn revoke(&mut self, now: Instant) {
        self.revoked.get_or_insert(now);
        self.lease.revoke();
    }
}
