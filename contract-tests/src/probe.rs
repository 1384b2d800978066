//! Records what handlers see, for a case to wait on and check.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use ferrybus::{Context, HandlerResult, Message};
use futures_util::future::{BoxFuture, ready};
use tokio::sync::watch;

/// One call to a handler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sighting {
    /// The start of the payload, as text.
    pub text: String,
    /// The message.
    pub message: Message,
    /// Which attempt it was.
    pub attempt: u32,
    /// When it was noted.
    pub at: Instant,
}

impl Sighting {
    pub(crate) fn new(message: &Message, attempt: u32) -> Self {
        let text = String::from_utf8_lossy(&message.body()[..message.body().len().min(64)])
            .trim_end()
            .to_owned();
        Self { text, message: message.clone(), attempt, at: Instant::now() }
    }
}

/// A list of [`Sighting`]s. Clones share it.
#[derive(Clone, Debug)]
pub struct Probe {
    seen: watch::Sender<Vec<Sighting>>,
    patience: Duration,
}

impl Probe {
    pub(crate) fn new(patience: Duration) -> Self {
        Self { seen: watch::Sender::default(), patience }
    }

    /// Notes a call.
    pub fn push(&self, sighting: Sighting) {
        self.seen.send_modify(|seen| seen.push(sighting));
    }

    /// Notes the message of this call.
    pub fn note<S>(&self, cx: &Context<S>) {
        self.push(Sighting::new(cx.message(), cx.attempt()));
    }

    /// A raw handler that notes each call, and returns what `decide` says.
    pub fn deciding<D>(
        &self,
        decide: D,
    ) -> impl Fn(Message, Context) -> BoxFuture<'static, HandlerResult> + Clone + use<D>
    where
        D: Fn(&Sighting) -> HandlerResult + Send + Sync + 'static,
    {
        let (probe, decide) = (self.clone(), Arc::new(decide));
        move |message, cx| {
            let sighting = Sighting::new(&message, cx.attempt());
            probe.push(sighting.clone());
            Box::pin(ready(decide(&sighting)))
        }
    }

    /// A raw handler that notes each call, and succeeds.
    pub fn accepting(
        &self,
    ) -> impl Fn(Message, Context) -> BoxFuture<'static, HandlerResult> + Clone + use<> {
        self.deciding(|_| Ok(()))
    }

    /// A raw handler that runs `work`, and notes the calls that succeed.
    pub fn completing<W, F>(
        &self,
        work: W,
    ) -> impl Fn(Message, Context) -> BoxFuture<'static, HandlerResult> + Clone + use<W, F>
    where
        W: Fn(Sighting) -> F + Send + Sync + 'static,
        F: Future<Output = HandlerResult> + Send + 'static,
    {
        let (probe, work) = (self.clone(), Arc::new(work));
        move |message, cx| {
            let (probe, working) = (probe.clone(), work(Sighting::new(&message, cx.attempt())));
            Box::pin(async move { working.await.map(|()| probe.note(&cx)) })
        }
    }

    /// What has been noted so far.
    pub fn seen(&self) -> Vec<Sighting> {
        self.seen.borrow().clone()
    }

    /// The text of each sighting so far.
    pub fn texts(&self) -> Vec<String> {
        self.seen.borrow().iter().map(|sighting| sighting.text.clone()).collect()
    }

    /// Waits until the list meets a condition.
    pub async fn until(
        &self,
        what: &str,
        mut done: impl FnMut(&[Sighting]) -> bool,
    ) -> Result<Vec<Sighting>> {
        let mut changes = self.seen.subscribe();
        let waited = tokio::time::timeout(self.patience, changes.wait_for(|seen| done(seen)))
            .await
            .map(drop);
        let texts = self.texts();
        waited.with_context(|| {
            format!(
                "waiting for {what}; saw {}, ending {:?}",
                texts.len(),
                &texts[texts.len().saturating_sub(12)..]
            )
        })?;
        Ok(self.seen())
    }

    /// The same sightings, with another limit on each wait.
    pub(crate) fn with_patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// Waits for this many sightings.
    pub async fn count(&self, count: usize) -> Result<Vec<Sighting>> {
        self.until(&format!("{count} calls"), |seen| seen.len() >= count).await
    }

    /// Waits for this many different texts.
    pub async fn distinct(&self, count: usize) -> Result<Vec<Sighting>> {
        let (mut texts, mut read) = (HashSet::new(), 0);
        let enough = |seen: &[Sighting]| {
            texts.extend(
                seen[std::mem::replace(&mut read, seen.len())..]
                    .iter()
                    .map(|sighting| sighting.text.clone()),
            );
            texts.len() >= count
        };
        self.until(&format!("{count} different messages"), enough).await
    }

    /// Waits for a sighting of this text.
    pub async fn text(&self, text: &str) -> Result<Sighting> {
        let seen = self
            .until(&format!("{text:?}"), |seen| seen.iter().any(|sighting| sighting.text == text))
            .await?;
        seen.into_iter().find(|sighting| sighting.text == text).context("it was there")
    }

    /// Checks that exactly these were seen, once each, in any order.
    pub fn check_once_each(&self, expected: &[Message]) -> Result<()> {
        let texts = self.texts();
        let expected: BTreeSet<String> =
            expected.iter().map(|message| Sighting::new(message, 0).text).collect();
        let seen: BTreeSet<String> = texts.iter().cloned().collect();
        ensure!(
            seen == expected,
            "missing or unexpected: {:?}",
            seen.symmetric_difference(&expected).take(10).collect::<Vec<_>>()
        );
        ensure!(texts.len() == seen.len(), "{} duplicates", texts.len() - seen.len());
        Ok(())
    }

    /// Checks that each `KEY:N` was first seen after `KEY:N-1`.
    pub fn check_key_order(&self) -> Result<()> {
        let mut next = HashMap::<String, usize>::new();
        for text in self.texts() {
            let (key, number) = text.split_once(':').context("not a numbered message")?;
            let (number, next) =
                (number.parse::<usize>()?, next.entry(key.to_owned()).or_default());
            ensure!(number <= *next, "{text} was handled before {key}:{next}");
            *next = (*next).max(number + 1);
        }
        Ok(())
    }
}
