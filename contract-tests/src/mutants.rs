//! Adapters with one planted bug each. They prove that the suite can fail.

use std::sync::Arc;
use std::time::Duration;

use ferrybus::adapter::{
    Adapter, Burial, Delivery, Demand, Retry, Sender, Subscription, async_trait,
};
use ferrybus::{Memory, Message, Result};
use libtest_mimic::Trial;

use crate::intercept::{Intercepted, Interceptor};
use crate::report::Verdict;
use crate::runner::judge;
use crate::{Target, cases};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    AcknowledgesEarly,
    DropsAHeader,
    ReordersAKey,
    LosesARetry,
    RetriesEarly,
    LosesADeadLetter,
    SendsTwice,
}

/// Each bug, and a case that must catch it.
const HUNT: [(Bug, &str); 7] = [
    (Bug::AcknowledgesEarly, "an_interrupted_handler_uses_no_attempt"),
    (Bug::DropsAHeader, "headers_keep_their_order_repeats_and_absent_values"),
    (Bug::ReordersAKey, "order_holds_at_high_concurrency"),
    (Bug::LosesARetry, "a_transient_failure_is_retried_until_it_succeeds"),
    (Bug::RetriesEarly, "retries_back_off_and_come_on_time"),
    (Bug::LosesADeadLetter, "a_permanent_error_is_dead_lettered_at_once"),
    (Bug::SendsTwice, "concurrent_publishes_arrive_once_each"),
];

#[async_trait]
impl Interceptor for Option<Bug> {
    async fn send(&self, inner: &dyn Sender, batch: &[Message]) -> Vec<Result<()>> {
        if *self == Some(Bug::SendsTwice) {
            inner.send(&batch[..1]).await;
        }
        inner.send(batch).await
    }

    async fn receive(&self, inner: &dyn Subscription, demand: Demand) -> Result<Vec<Delivery>> {
        let mut deliveries = inner.receive(demand).await?;
        match self {
            Some(Bug::AcknowledgesEarly) => drop(
                inner.acknowledge(&Vec::from_iter(deliveries.iter().map(|one| one.receipt))).await,
            ),
            Some(Bug::ReordersAKey) => deliveries.reverse(),
            Some(Bug::DropsAHeader) => {
                for delivery in &mut deliveries {
                    // As a map of names would.
                    let mut names = std::collections::HashSet::new();
                    *delivery.message.headers_mut() = delivery
                        .message
                        .headers()
                        .iter()
                        .filter(|(name, _)| names.insert(*name))
                        .collect();
                }
            }
            _ => {}
        }
        Ok(deliveries)
    }

    async fn retry(&self, inner: &dyn Subscription, batch: &[Retry]) -> Vec<Result<()>> {
        let mut batch = batch.to_vec();
        match self {
            Some(Bug::LosesARetry) => {
                return inner
                    .acknowledge(&Vec::from_iter(batch.iter().map(|one| one.receipt)))
                    .await;
            }
            Some(Bug::RetriesEarly) => batch.iter_mut().for_each(|retry| retry.delay /= 2),
            _ => {}
        }
        inner.retry(&batch).await
    }

    async fn bury(&self, inner: &dyn Subscription, batch: &[Burial]) -> Vec<Result<()>> {
        match self {
            Some(Bug::LosesADeadLetter) => {
                inner.acknowledge(&Vec::from_iter(batch.iter().map(|one| one.receipt))).await
            }
            _ => inner.bury(batch).await,
        }
    }
}

fn target(bug: Option<Bug>) -> Arc<Target> {
    let open = move |url: String| async move {
        Ok(Intercepted(Arc::new(Memory::open(&url)?) as Arc<dyn Adapter>, Arc::new(bug)))
    };
    let mut target = Target::new("mutant", "memory://mutants", open);
    if bug.is_some() {
        target.patience = Duration::from_secs(10);
    }
    Arc::new(target)
}

/// One test for each planted bug. It passes if a case fails with the bug, and passes without it.
pub fn mutant_trials() -> Vec<Trial> {
    let trial = |(bug, name): (Bug, &'static str)| {
        Trial::test(format!("mutants::{bug:?}"), move || {
            let case =
                cases::all().into_iter().find(|case| case.name == name).ok_or("no such case")?;
            match (judge(&target(None), &case), judge(&target(Some(bug)), &case)) {
                (Verdict::Pass, Verdict::Fail(_)) => Ok(()),
                (Verdict::Pass, _) => Err(format!("{name} missed the bug").into()),
                _ => Err(format!("{name} fails even without the bug").into()),
            }
        })
    };
    HUNT.map(trial).into()
}
