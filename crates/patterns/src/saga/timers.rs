//! Moving on the instances whose time has come.
//!
//! A timeout goes through the topic of replies, behind any reply that waits there. It is held back
//! while the broker or the relay is down, since commands and replies then wait in outboxes. The
//! deadline of a wait for an event is also held back by the lag of the events' group.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Statement, commit, in_time, millis};
use ferrybus_runtime::Bus;
use tokio::time::Instant;

use super::instance::{Locked, NEXT_DUE, begin_turn};
use super::lag::Lag;
use super::machine::Input;
use super::plan::Plan;

/// After an outage, timers wait for as long as it lasted, within these bounds, while the other services catch up.
const SHORTEST_GRACE: Duration = Duration::from_secs(1);
const LONGEST_GRACE: Duration = Duration::from_secs(30);
const CHECK_PERIOD: Duration = Duration::from_millis(500);

/// Whether timers may fire.
struct Hold {
    down_since: Option<Instant>,
    until: Instant,
}

impl Hold {
    fn new(now: Instant) -> Self {
        Self { down_since: None, until: now }
    }

    fn note(&mut self, is_up: bool, now: Instant) {
        if !is_up {
            self.down_since.get_or_insert(now);
        } else if let Some(since) = self.down_since.take() {
            self.until = self.until.max(now + (now - since).clamp(SHORTEST_GRACE, LONGEST_GRACE));
        }
    }

    fn is_over(&self, now: Instant) -> bool {
        self.down_since.is_none() && now >= self.until
    }
}

/// The latest look at the relay and the broker.
#[derive(Clone, Copy)]
struct Check {
    at: Instant,
    is_up: bool,
    has_pinged: bool,
}

struct DueInstance {
    uid: String,
    awaits_event: bool,
}

pub(super) struct Timers<'a, DB: Database> {
    connections: &'a Connections<DB>,
    bus: &'a Bus,
    plans: &'a [Arc<Plan>],
    hold: Hold,
    checked: Option<Check>,
    lag: Lag<'a>,
}

impl<'a, DB: Database> Timers<'a, DB> {
    pub fn new(connections: &'a Connections<DB>, bus: &'a Bus, plans: &'a [Arc<Plan>]) -> Self {
        let (hold, lag) = (Hold::new(Instant::now()), Lag::new(bus, plans));
        Self { connections, bus, plans, hold, checked: None, lag }
    }

    /// Returns whether any instance moved. `gets_replies` says whether their consumer is receiving,
    /// and `idle` ends once that of events holds none.
    pub async fn fire_due(&mut self, gets_replies: bool, idle: impl Future) -> Result<bool> {
        self.connections.require_primary().await?;
        let mut due = Vec::new();
        for plan in self.plans {
            due.extend(self.oldest_due(plan, true, Duration::ZERO).await?.map(|it| (plan, it)));
        }
        let is_up = gets_replies && self.can_send(!due.is_empty()).await?;
        self.hold.note(is_up, Instant::now());
        let (with_timers, mut has_fired) = (self.hold.is_over(Instant::now()), false);
        if with_timers && due.iter().any(|(_, oldest)| oldest.awaits_event) {
            self.lag.check(idle).await;
        }
        for (plan, oldest) in due {
            // An operator's word needs no broker.
            let next = match with_timers && !oldest.awaits_event {
                true => Some(oldest),
                false => self.oldest_due(plan, with_timers, self.lag.known()).await?,
            };
            let Some(DueInstance { uid, .. }) = next else { continue };
            match in_time(self.fire_one(plan, with_timers)).await {
                Ok(fired) => has_fired |= fired,
                Err(error) => {
                    // Otherwise it would stay first in line, and hold up all the others.
                    let postpone = "UPDATE ferrybus_sagas SET due_at = {now} + 10000 WHERE uid = $1 AND due_at <= {now}";
                    self.connections.run(Statement::new(postpone).text(&*uid)).await?;
                    tracing::warn!(%error, saga = plan.name, uid, "a saga cannot move, and is tried again in 10 s");
                }
            }
        }
        Ok(has_fired)
    }

    /// A ping may cost money, so the broker gets one only when something is due.
    async fn can_send(&mut self, is_due: bool) -> Result<bool> {
        if let Some(check) = self.checked.filter(|check| check.at.elapsed() < CHECK_PERIOD)
            && (check.has_pinged || !is_due)
        {
            return Ok(check.is_up);
        }
        let relay = Statement::new("SELECT 1 FROM ferrybus_outbox_relay WHERE expires_at >= {now}");
        let problem = match self.connections.run(relay).await?.is_empty() {
            true => Some("no relay is publishing".to_owned()),
            false if is_due => self.bus.ping().await.err().map(|error| error.to_string()),
            false => None,
        };
        if problem.is_some() && self.checked.is_none_or(|check| check.is_up) {
            tracing::warn!(saga = self.plans[0].name, problem, "timeouts are held back");
        }
        let check = Check { at: Instant::now(), is_up: problem.is_none(), has_pinged: is_due };
        Ok(self.checked.insert(check).is_up)
    }

    /// On SQLite, a look must not take the write lock.
    async fn oldest_due(
        &self,
        plan: &Plan,
        with_timers: bool,
        lag: Duration,
    ) -> Result<Option<DueInstance>> {
        let sql = "SELECT uid, waits FROM (
                SELECT *, (SELECT count(*) FROM ferrybus_saga_waits AS w WHERE w.uid = ferrybus_sagas.uid AND is_live = 1) AS waits
                FROM ferrybus_sagas WHERE name = $1 AND version = $2 AND due_at <= {now}
            ) AS due WHERE signal IS NOT NULL OR $3 = 1 AND (due_at <= {now} - $4 OR waits = 0) ORDER BY due_at LIMIT 1";
        let rows =
            self.connections.run(of_plan(Statement::new(sql), plan, with_timers, lag)).await?;
        rows.first()
            .map(|row| Ok(DueInstance { uid: row.string(0)?, awaits_event: row.number(1)? > 0 }))
            .transpose()
    }

    async fn fire_one(&self, plan: &Plan, with_timers: bool) -> Result<bool> {
        let mut session = self.connections.session().await?;
        let mut tx = begin_turn(&mut session).await?;
        let next_due = |next| of_plan(next, plan, with_timers, self.lag.known());
        let found = Locked::find(&mut tx, NEXT_DUE, next_due).await?;
        let Some(mut instance) = found else { return Ok(false) };
        if instance.take_event(&mut tx, plan).await? {
            return commit(tx).await.map(|()| true);
        }
        match instance.signal.take() {
            None if instance.machine.is_waiting() => instance.queue_timeout(&mut tx).await?,
            signal => instance.advance(&mut tx, plan, signal.unwrap_or(Input::Due)).await?,
        }
        commit(tx).await.map(|()| true)
    }
}

fn of_plan(statement: Statement, plan: &Plan, with_timers: bool, lag: Duration) -> Statement {
    let statement = statement.text(plan.name).number(i64::from(plan.version));
    statement.number(i64::from(with_timers)).number(millis(lag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_wait_after_an_outage_for_as_long_as_it_lasted_up_to_a_bound() {
        for (outage, grace) in [(0, 1), (7, 7), (3600, 30)] {
            let (start, seconds) = (Instant::now(), Duration::from_secs);
            let (mut hold, end) = (Hold::new(start), start + seconds(outage));
            hold.note(false, start);
            assert!(!hold.is_over(end + seconds(grace)));
            hold.note(true, end);
            assert!(!hold.is_over(end + seconds(grace) / 2) && hold.is_over(end + seconds(grace)));
        }
    }
}
