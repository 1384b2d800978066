//! Any sequence of events keeps the state whole, and whatever is left then drains.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;
use crate::consumer::crashes::{Caution, Evidence, ShortHash};

#[derive(Clone, Debug)]
enum Step {
    /// So many messages of a key, or of the unordered topic.
    Admit(Option<u8>, usize),
    Take(usize),
    Finish(Index, Ends),
    FailAll,
    Wait(u64),
    Settle,
    Spill,
    /// Whether the write succeeds.
    WriteRecords(bool),
    /// Whether every message is on a dead process's list.
    Learn(Caution, bool),
    Pause(bool),
    Revoke,
    Lose,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let ends = prop::sample::select(vec![
        Ends::Done,
        Ends::Done,
        Ends::Transient,
        Ends::Transient,
        Ends::Permanent,
        Ends::Unavailable,
        Ends::Interrupted,
    ]);
    let caution = prop::sample::select(vec![Caution::None, Caution::Limited, Caution::Full]);
    let step = prop_oneof![
        12 => (prop::option::weighted(0.8, 0..14_u8), 1..5_usize).prop_map(|(key, count)| Step::Admit(key, count)),
        12 => (1..12_usize).prop_map(Step::Take),
        12 => (any::<Index>(), ends).prop_map(|(job, ends)| Step::Finish(job, ends)),
        3 => Just(Step::FailAll),
        8 => prop::sample::select(vec![1, 300, 1100, 6000, 70_000]).prop_map(Step::Wait),
        4 => Just(Step::Settle),
        4 => Just(Step::Spill),
        8 => prop::bool::weighted(0.9).prop_map(Step::WriteRecords),
        1 => (caution, any::<bool>()).prop_map(|(caution, all)| Step::Learn(caution, all)),
        1 => prop::bool::weighted(0.3).prop_map(Step::Pause),
        1 => Just(Step::Revoke),
        1 => Just(Step::Lose),
    ];
    prop::collection::vec(step, 0..150)
}

struct Model {
    h: Harness,
    running: Vec<Job>,
    /// The lease of each delivery that has not been settled, by its position.
    unsettled: BTreeMap<u64, Lease>,
    /// For each key, the highest position that has started.
    started: BTreeMap<String, u64>,
}

impl Model {
    fn apply(&mut self, step: Step) {
        let h = &mut self.h;
        match step {
            Step::Admit(key, count) => (0..count).for_each(|_| {
                let position = h.texts.len();
                self.unsettled.insert(position as u64, h.lease.clone());
                h.admit(&key.map_or(position.to_string(), |key| format!("{key}:{position}")));
            }),
            Step::Take(count) => (0..count).for_each(|_| self.take()),
            Step::Finish(job, ends) if !self.running.is_empty() => {
                h.finish(self.running.remove(job.index(self.running.len())), ends);
            }
            Step::Finish(..) => {}
            Step::FailAll => self.running.drain(..).for_each(|job| h.finish(job, Ends::Transient)),
            Step::Wait(millis) => h.wait(Duration::from_millis(millis)),
            Step::Settle => self.settle(),
            Step::Spill => h.spill(),
            Step::WriteRecords(is_written) => self.take_crash_step(is_written),
            Step::Learn(caution, has_all) => {
                let in_hand = h.state.messages.iter().filter(|_| has_all);
                let candidates = in_hand.map(|(_, it)| ShortHash::of(it.fingerprint())).collect();
                h.state.learn_of_crashes(Evidence { caution, candidates, ..Evidence::default() });
            }
            Step::Pause(is_paused) => h.state.set_paused(is_paused, h.now),
            Step::Revoke => h.end_lease(Lease::revoke),
            Step::Lose => h.end_lease(Lease::lose),
        }
    }

    fn take(&mut self) {
        let Some(job) = self.h.take() else { return };
        assert!(!self.h.state.is_paused_on_request);
        if let Some((key, position)) = text_of(&job).split_once(':') {
            let position = position.parse().unwrap();
            let has_key = |text: &str| text.split_once(':').is_some_and(|it| it.0 == key);
            assert!(!self.running.iter().any(|other| has_key(&text_of(other))), "two of {key} run");
            assert!(
                self.started.insert(key.to_owned(), position) <= Some(position),
                "{key} went back"
            );
            // Whatever came before it has left, or is about to be acknowledged.
            let mut in_hand = self.h.state.receipts().map(|receipt| receipt.position());
            assert!(!in_hand.any(|it| it < position && has_key(&self.h.texts[it as usize])));
        }
        self.running.push(job);
    }

    fn take_crash_step(&mut self, is_written: bool) {
        let (state, now) = (&mut self.h.state, self.h.now);
        let error = ferrybus_core::Error::new(ferrybus_core::ErrorKind::Unavailable, "down");
        match state.next_crash_step(now) {
            Some(CrashStep::List(_)) => state.listed(is_written),
            Some(CrashStep::Prepare { .. }) => drop(state.begin_isolation(now)),
            Some(CrashStep::Announce { .. }) => {
                assert!(self.running.is_empty(), "it would not be alone");
                state.announced(is_written.then_some(()).ok_or(error), now);
            }
            Some(CrashStep::Record { ends_isolation: true, .. }) => state.isolation_ended(now),
            _ => {}
        }
    }

    fn settle(&mut self) {
        let (state, now) = (&mut self.h.state, self.h.now);
        let mut receipts = std::mem::take(&mut state.settlements.acks);
        for (slot, retry) in std::mem::take(&mut state.settlements.retries) {
            receipts.push(retry.receipt);
            state.retried(slot, now);
        }
        for (slot, rejection) in std::mem::take(&mut state.settlements.burials) {
            receipts.push(rejection.receipt);
            state.buried(slot, true, now);
        }
        for receipt in std::mem::take(&mut state.settlements.releases) {
            assert_ne!(self.unsettled[&receipt.position()].state(), LeaseState::Held);
            receipts.push(receipt);
        }
        for receipt in receipts {
            assert!(self.unsettled.remove(&receipt.position()).is_some(), "it was settled twice");
        }
    }

    /// Each message is in the one list that its phase has, and none is missing.
    fn check(&self) {
        let state = &self.h.state;
        let with = |is_it: fn(Phase) -> bool| {
            BTreeSet::from_iter(state.messages.iter().filter(|it| is_it(it.1.phase)).map(|it| it.0))
        };
        assert_eq!(with(|it| it == Phase::Ready).len(), state.ready.len());
        assert_eq!(with(|it| it == Phase::Delayed), state.delayed.iter().map(|it| it.1).collect());
        assert_eq!(with(|it| it == Phase::Paused), state.paused.iter().copied().collect());
        assert_eq!(
            with(|it| matches!(it, Phase::Failed(_))),
            state.last_attempts.iter().copied().collect()
        );
        assert_eq!(
            with(|it| matches!(it, Phase::Running { .. })),
            self.running.iter().map(|it| it.slots[0]).collect()
        );
        let Settlements { retries, burials, acks, releases, .. } = &state.settlements;
        let settling = retries.iter().map(|it| it.0).chain(burials.iter().map(|it| it.0));
        assert_eq!(with(|it| it == Phase::Settling), settling.collect());
        assert!(state.paused.is_empty() || state.breaker.is_open());
        let bytes = state.messages.iter().map(|(_, message)| message.size()).sum();
        assert_eq!(state.window.held, Load { messages: state.messages.len(), bytes });
        let known = state.receipts().chain(acks.iter().chain(releases).copied());
        let known = BTreeSet::from_iter(known.map(|receipt| receipt.position()));
        let mut owed = self.unsettled.iter().filter(|(_, lease)| lease.state() != LeaseState::Lost);
        assert!(owed.all(|(position, _)| known.contains(position)), "a message has vanished");
    }

    fn drain(&mut self) {
        self.apply(Step::Pause(false));
        let end = self.h.now + 3600 * SECOND;
        while self.h.state.idle_since().is_none() {
            self.running.drain(..).for_each(|job| self.h.finish(job, Ends::Done));
            [Step::Settle, Step::Spill, Step::WriteRecords(true), Step::Take(1)]
                .into_iter()
                .for_each(|it| self.apply(it));
            let has_work = [Need::CrashStep, Need::BacklogStep, Need::Burials]
                .map(|it| self.h.state.meets(it));
            if self.running.is_empty()
                && !has_work.contains(&true)
                && self.h.state.idle_since().is_none()
            {
                assert!(self.h.step_towards(end), "it waits for nothing that will come");
            }
            self.check();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

    #[test]
    fn every_message_is_settled_once_and_in_its_keys_order(
        steps in steps(),
        attempts in 1..4_u32,
        prefetch in prop::sample::select(vec![4, 24, 1024]),
    ) {
        let h = Harness::new(|it| {
            (it.prefetch, it.max_pause) = (Some(prefetch), 100 * SECOND);
            it.retry = it.retry.clone().attempts(attempts);
        });
        let mut model = Model { h, running: Vec::new(), unsettled: BTreeMap::new(), started: BTreeMap::new() };
        for step in steps {
            model.apply(step);
            model.check();
        }
        model.drain();
    }
}
