use std::fmt;

use ferrybus_core::adapter::{DeadLetterScan, Resolution, check_name};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Message, Result};

use crate::Bus;
use crate::publish::check_message;
use crate::support::{each_within, within};

const PAGE: usize = 256;
/// A scan of a queue begins by fetching all of it.
const BEGIN_TIMEOUTS: u32 = 20;

/// The dead letters of one group on one topic.
///
/// Each operation goes through those that were there when it began, oldest first. So it ends, even
/// if replayed messages fail again. An operation that is dropped halfway loses nothing.
#[derive(Clone, Debug)]
pub struct DeadLetters {
    bus: Bus,
    topic: String,
    group: String,
}

impl DeadLetters {
    pub(crate) fn new(bus: Bus, topic: &str, group: &str) -> Self {
        Self { bus, topic: topic.to_owned(), group: group.to_owned() }
    }

    /// Starts to read them a page at a time. Reading changes nothing.
    pub async fn scan(&self) -> Result<Scan> {
        check_name("topic", &self.topic)?;
        check_name("group", &self.group)?;
        let inner = within(
            self.bus.timeout * BEGIN_TIMEOUTS,
            self.bus.shared.adapter.dead_letters(&self.topic, &self.group),
        )
        .await?;
        Ok(Scan { inner, bus: self.bus.clone() })
    }

    /// Reads them all into memory.
    pub async fn list(&self) -> Result<Vec<DeadLetter>> {
        let mut letters = Vec::new();
        let keep = |letter: &DeadLetter| {
            letters.push(letter.clone());
            None
        };
        self.resolve(keep).await?;
        Ok(letters)
    }

    /// Delivers the selected ones again, to this group alone, with fresh attempts. Each is removed
    /// once its replay is stored. Gives how many there were.
    pub async fn replay(&self, mut select: impl FnMut(&DeadLetter) -> bool) -> Result<usize> {
        self.resolve(|letter| {
            select(letter).then(|| Resolution::replay(letter.id(), letter.message().clone()))
        })
        .await
    }

    /// Replays one dead letter with changes. The message keeps its id, unless `edit` sets another.
    pub async fn replay_edited(
        &self,
        id: &str,
        mut edit: impl FnMut(Message) -> Message,
    ) -> Result<()> {
        let mut refusal = Ok(());
        let decide = |letter: &DeadLetter| {
            let message = (letter.id() == id).then(|| edit(letter.message().clone()))?;
            refusal = check_message(&message, self.bus.capabilities());
            refusal.is_ok().then(|| Resolution::replay(id, message))
        };
        let replayed = self.resolve(decide).await?;
        refusal?;
        if replayed == 0 {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("no dead letter has the id {id:?}"),
            ));
        }
        Ok(())
    }

    /// Removes the selected ones for good. Gives how many there were.
    pub async fn discard(&self, mut select: impl FnMut(&DeadLetter) -> bool) -> Result<usize> {
        self.resolve(|letter| select(letter).then(|| Resolution::discard(letter.id()))).await
    }

    async fn resolve(
        &self,
        mut decide: impl FnMut(&DeadLetter) -> Option<Resolution>,
    ) -> Result<usize> {
        let mut scan = self.scan().await?;
        let mut done = 0;
        let outcome = async {
            while let Some(page) = scan.next_page().await? {
                let batch: Vec<Resolution> = page.iter().filter_map(&mut decide).collect();
                if !batch.is_empty() {
                    let results =
                        each_within(self.bus.timeout, batch.len(), scan.inner.resolve(&batch))
                            .await;
                    done += results.iter().filter(|result| result.is_ok()).count();
                    results.into_iter().collect::<Result<()>>()?;
                }
            }
            Ok(done)
        }
        .await;
        scan.close().await;
        outcome.map_err(|error: Error| {
            error.context(format_args!("stopped after {done} dead letters"))
        })
    }
}

/// One pass over a group's dead letters.
pub struct Scan {
    inner: Box<dyn DeadLetterScan>,
    bus: Bus,
}

impl Scan {
    /// The next page, or `None` at the end. If this future is dropped, start a new scan.
    pub async fn next_page(&mut self) -> Result<Option<Vec<DeadLetter>>> {
        let page = within(self.bus.timeout, self.inner.next_page(PAGE)).await?;
        Ok(Some(page).filter(|page| !page.is_empty()))
    }

    /// Ends the scan. Dropping it does that too, but a scan that follows at once may then miss some.
    pub async fn close(mut self) {
        // A broker that does not answer takes the dead letters back when the connection ends.
        let _ = tokio::time::timeout(self.bus.timeout, self.inner.close()).await;
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").finish_non_exhaustive()
    }
}
