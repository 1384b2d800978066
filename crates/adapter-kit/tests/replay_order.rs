//! Two operators on one ordered queue of dead letters, who have different rights.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ferrybus_adapter_kit::{
    Envelope, FetchSettings, Queue, QueueDeadLetters, QueueSender, QueueSettings, ReceivedMessage,
};
use ferrybus_core::adapter::{
    DeadLetterScan, DeadLetterStore, GroupRecords, Narrowing, Resolution, async_trait,
};
use ferrybus_core::{Error, ErrorKind, Message, Result};
use parking_lot::Mutex;

#[derive(Default)]
struct Broker {
    /// Whether each dead letter is visible, by its id.
    letters: Mutex<BTreeMap<String, bool>>,
    records: Mutex<BTreeMap<String, String>>,
    replayed: Mutex<usize>,
    /// What the next write of records fails with.
    outage: Mutex<Option<Error>>,
}

#[derive(Clone)]
struct Operator {
    broker: Arc<Broker>,
    may_count: bool,
    has_records: bool,
}

fn allow(is_allowed: bool) -> Result<()> {
    if is_allowed { Ok(()) } else { Err(Error::new(ErrorKind::Denied, "no right")) }
}

#[async_trait]
impl QueueSender for Operator {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        *self.broker.replayed.lock() += envelopes.len();
        vec![Ok(()); envelopes.len()]
    }
}

#[async_trait]
impl Queue for Operator {
    fn fetch_settings(&self) -> FetchSettings {
        FetchSettings::new(10)
    }

    async fn fetch(&self, _: usize, _: Duration, _: Duration) -> Result<Vec<ReceivedMessage>> {
        let mut letters = self.broker.letters.lock();
        let take = |(id, is_visible): (&String, &mut bool)| {
            let envelope = Message::new("").with_key("k").into();
            std::mem::take(is_visible)
                .then(|| ReceivedMessage::new(envelope, id.clone(), UNIX_EPOCH))
        };
        Ok(letters.iter_mut().filter_map(take).collect())
    }

    async fn set_visibility(&self, handles: &[String], timeout: Duration) -> Vec<Result<()>> {
        self.broker.letters.lock().extend(handles.iter().map(|id| (id.clone(), timeout.is_zero())));
        vec![Ok(()); handles.len()]
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        self.broker.letters.lock().retain(|id, _| !handles.contains(id));
        vec![Ok(()); handles.len()]
    }

    async fn message_count(&self) -> Result<Option<u64>> {
        allow(self.may_count).map(|()| Some(self.broker.letters.lock().len() as u64))
    }
}

#[async_trait]
impl GroupRecords for Operator {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        allow(self.has_records).map(|()| self.broker.records.lock().clone())
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        allow(self.has_records)?;
        self.broker.outage.lock().take().map_or(Ok(()), Err)?;
        let mut records = self.broker.records.lock();
        records.retain(|name, _| !changes.contains_key(name));
        records.extend(changes.iter().filter_map(|(name, it)| Some((name.clone(), it.clone()?))));
        Ok(())
    }
}

/// Adds a dead letter, and then lists all that are visible.
async fn scan(operator: &Operator) -> Result<Box<dyn DeadLetterScan>> {
    let id = operator.broker.letters.lock().len().to_string();
    operator.broker.letters.lock().insert(id, true);
    let (queue, minute) = (Arc::new(operator.clone()), Duration::from_secs(60));
    let store = QueueDeadLetters {
        topic: "orders".into(),
        group: "billing".into(),
        dead: queue.clone(),
        replays: Ok(queue.clone()),
        is_ordered: true,
        records: Some(queue),
        retention: None,
        settings: QueueSettings { visibility_timeout: minute, longest_delay: minute },
    };
    store.scan(&Narrowing::default()).await
}

async fn resolve(operator: &Operator, resolution: Resolution) -> Result<()> {
    let mut scan = scan(operator).await?;
    let page = scan.next_page(10).await?;
    let results = scan.resolve(&page, resolution).await;
    scan.close().await;
    results.into_iter().collect()
}

#[tokio::test]
async fn an_operator_who_cannot_count_waits_for_the_listing_of_one_who_can() -> Result<()> {
    let first = Operator { broker: Arc::default(), may_count: true, has_records: true };
    let second = Operator { may_count: false, ..first.clone() };
    let mut listing = scan(&first).await?;
    let refusal = resolve(&second, Resolution::Replay).await.map_err(|error| error.kind());
    assert_eq!((refusal, *first.broker.replayed.lock()), (Err(ErrorKind::Conflict), 0));
    listing.close().await;
    resolve(&second, Resolution::Replay).await?;
    assert_eq!(*first.broker.replayed.lock(), 3);
    assert!(first.broker.records.lock().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_replay_needs_the_count_or_the_records_and_a_discard_neither() -> Result<()> {
    let neither = Operator { broker: Arc::default(), may_count: false, has_records: false };
    let refusal = resolve(&neither, Resolution::Replay).await.map_err(|error| error.kind());
    assert_eq!((refusal, *neither.broker.replayed.lock()), (Err(ErrorKind::Denied), 0));
    resolve(&neither, Resolution::Discard).await?;
    resolve(&Operator { may_count: true, ..neither.clone() }, Resolution::Replay).await?;
    assert_eq!(*neither.broker.replayed.lock(), 1);
    Ok(())
}

#[tokio::test]
async fn a_listing_that_fails_to_note_itself_hides_nothing() {
    for may_count in [false, true] {
        let operator = Operator { broker: Arc::default(), may_count, has_records: true };
        *operator.broker.outage.lock() = Some(Error::new(ErrorKind::Unavailable, "down"));
        assert_eq!(scan(&operator).await.err().map(|it| it.kind()), Some(ErrorKind::Unavailable));
        assert!(operator.broker.letters.lock()["0"]);
    }
}
