//! Publishing to one topic.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ferrybus_core::adapter::{Sender, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::client::Sql;
use crate::temporary;

/// A publish waits no longer for it, and the next sweep goes on.
const LONGEST_SWEEP: Duration = Duration::from_secs(1);

pub(crate) struct TopicSender {
    sql: Sql,
    topic: Topic,
    swept_at: Mutex<Option<Instant>>,
}

impl TopicSender {
    pub fn new(sql: Sql, topic: Topic) -> Self {
        Self { sql, topic, swept_at: Mutex::default() }
    }

    /// With no consumer running, nothing else would stop the log from growing for a dead listener.
    async fn sweep_if_due(&self) {
        let is_stale = |at: &mut Instant| at.elapsed() >= self.sql.lease;
        let is_due = {
            let mut swept_at = self.swept_at.lock();
            swept_at.as_mut().is_none_or(is_stale).then(|| *swept_at = Some(Instant::now()))
        };
        if is_due.is_some() {
            let _ = timeout(LONGEST_SWEEP, temporary::sweep(&*self.sql.database)).await;
        }
    }
}

/// Counts a send that is dropped before its answer.
struct Unanswered<'a>(Option<&'a AtomicUsize>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.inspect(|count| _ = count.fetch_add(1, Ordering::SeqCst));
    }
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let Self { sql, topic, .. } = self;
        self.sweep_if_due().await;
        let abandoned = topic.is_ordered().then_some(&*sql.abandoned_sends);
        // A statement whose caller has timed out goes on, and this one must not overtake it.
        while let Some(counter) = abandoned
            && let count @ 1.. = counter.load(Ordering::SeqCst)
        {
            sql.database.until_abandoned_work_ends().await;
            let _ = counter.compare_exchange(count, 0, Ordering::SeqCst, Ordering::SeqCst);
        }
        let mut unanswered = Unanswered(abandoned);
        let (name, messages) = (sql.names.plain(topic.name()), Vec::from_iter(batch));
        let result = match sql.database.append(&name, None, &messages).await {
            Ok(false) if !topic.allows_no_group() => Err(errors::no_group(topic.name())),
            stored => stored.map(drop),
        };
        unanswered.0.take();
        sql.changed.notify_waiters();
        vec![result; batch.len()]
    }
}
