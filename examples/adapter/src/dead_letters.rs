use ferrybus::adapter::{
    DeadLetterScan, DeadLetterStore, Narrowing, Resolution, async_trait, errors,
};
use ferrybus::{DeadLetter, Result};

use crate::instance::Entry;
use crate::{Queue, Toy};

#[derive(Clone)]
pub struct Store {
    pub toy: Toy,
    pub topic: String,
    pub group: String,
}

impl Store {
    fn each(
        &self,
        batch: &[DeadLetter],
        change: impl Fn(&mut Queue, &DeadLetter) -> Result<()>,
    ) -> Vec<Result<()>> {
        let one =
            |letter| self.toy.queue(&self.topic, &self.group, |queue| change(queue, letter))?;
        batch.iter().map(one).collect()
    }
}

fn deliver(queue: &mut Queue, letter: &DeadLetter) -> Result<()> {
    queue.entries.push(Entry::new(letter.message()));
    Ok(())
}

#[async_trait]
impl DeadLetterStore for Store {
    async fn scan(&self, _: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let unread = self.toy.queue(&self.topic, &self.group, |queue| queue.dead.clone())?;
        Ok(Box::new(Scan(self.clone(), unread.into_iter())))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.each(batch, |queue, letter| {
            if queue.dead.iter().all(|other| other.id() != letter.id()) {
                queue.dead.push(letter.clone());
            }
            Ok(())
        })
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.each(batch, deliver)
    }
}

struct Scan(Store, std::vec::IntoIter<DeadLetter>);

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        Ok(self.1.by_ref().take(max).collect())
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        self.0.each(batch, |queue, letter| {
            let place = queue.dead.iter().position(|other| other.id() == letter.id());
            queue.dead.remove(place.ok_or_else(|| errors::taken(letter.id()))?);
            if resolution == Resolution::Replay { deliver(queue, letter) } else { Ok(()) }
        })
    }
}
