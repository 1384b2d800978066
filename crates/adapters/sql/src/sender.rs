//! Publishing to one topic.

use std::sync::atomic::{AtomicUsize, Ordering};

use ferrybus_core::adapter::{Sender, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};

use crate::client::Sql;

pub(crate) struct TopicSender {
    pub sql: Sql,
    pub topic: Topic,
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
        let Self { sql, topic } = self;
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
