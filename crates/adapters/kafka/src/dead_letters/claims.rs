//! Who took which dead letter.
//!
//! Kafka cannot delete one record, so a compacted topic says which ones are taken. An operator writes
//! `claim/ID/OPERATOR`, reads the topic up to that record, and goes on only if no live claim came
//! first. After the replay it writes `done/PARTITION/ID`. A claim with no value is withdrawn.

use std::collections::HashMap;
use std::time::Duration;

use ferrybus_core::adapter::errors;
use ferrybus_core::{Message, Result};
use rdkafka::Message as _;
use rdkafka::message::BorrowedMessage;

use crate::client::Kafka;
use crate::reader::Reader;
use crate::wire::{self, Record};

/// How long the claims of an operator that died keep others out.
const CLAIM_LIFE: Duration = Duration::from_secs(30);
const NOTES_PER_READ: usize = 10_000;

/// What the topic says.
#[derive(Default)]
struct State {
    /// For each `PARTITION/ID`: the offset before which its copies are done. An import may bring it back.
    done: HashMap<String, i64>,
    /// For each id: who holds it, and until when by the broker's clock.
    held: HashMap<String, (String, i64)>,
}

impl State {
    fn apply(&mut self, key: &str, value: Option<i64>, at: i64) {
        if let Some(id) = key.strip_prefix("done/") {
            self.done.extend(value.map(|before| (id.to_owned(), before)));
        } else if let Some((id, operator)) =
            key.strip_prefix("claim/").and_then(|rest| rest.rsplit_once('/'))
            && self.held.get(id).is_none_or(|(holder, until)| holder == operator || *until <= at)
        {
            let claim = (operator.to_owned(), at + CLAIM_LIFE.as_millis() as i64);
            match value {
                Some(_) => self.held.insert(id.to_owned(), claim),
                None => self.held.remove(id),
            };
        }
    }
}

pub(super) struct Claims {
    kafka: Kafka,
    topic: String,
    reader: Reader,
    state: State,
    operator: String,
}

impl Claims {
    pub async fn read(kafka: &Kafka, group: &str, topic: &str) -> Result<Self> {
        let mut reader = Reader::new(&kafka.config, group, topic)?;
        reader.turn_to(0, 0..0)?;
        let operator = uuid::Uuid::now_v7().simple().to_string();
        let mut claims = Self {
            kafka: kafka.clone(),
            topic: topic.to_owned(),
            reader,
            state: State::default(),
            operator,
        };
        claims.catch_up().await.map(|()| claims)
    }

    pub fn is_done(&self, partition: i32, id: &str, offset: i64) -> bool {
        self.state.done.get(&format!("{partition}/{id}")).is_some_and(|before| offset < *before)
    }

    async fn catch_up(&mut self) -> Result<()> {
        let convert = |record: &BorrowedMessage<'_>| {
            let key = String::from_utf8_lossy(record.key().unwrap_or_default()).into_owned();
            (
                key,
                wire::parse(record.payload().map(Vec::from)),
                record.timestamp().to_millis().unwrap_or(0),
            )
        };
        let offsets = self.reader.offsets(0).await?;
        self.reader.unread = self.reader.unread.start.max(offsets.start)..offsets.end;
        while !self.reader.unread.is_empty() {
            for (key, value, at) in self.reader.read(NOTES_PER_READ, convert).await? {
                self.state.apply(&key, value, at);
            }
        }
        Ok(())
    }

    async fn write(&self, notes: Vec<Message>) -> Result<()> {
        let records = notes.iter().map(|note| Record::new(&self.topic, Some(0), note));
        self.kafka.producer.send(records).await.into_iter().collect()
    }

    fn note(&self, id: &str) -> Message {
        Message::default().with_key(format!("claim/{id}/{}", self.operator))
    }

    /// Takes ids and offsets, and returns whether each is now ours.
    pub async fn claim(
        &mut self,
        partition: i32,
        letters: &[(&str, i64)],
    ) -> Result<Vec<Result<()>>> {
        self.write(letters.iter().map(|(id, _)| self.note(id).with_payload("1")).collect()).await?;
        self.catch_up().await?;
        let verdict = |&(id, offset): &(&str, i64)| match self.state.held.get(id) {
            _ if self.is_done(partition, id, offset) => Err(errors::taken(id)),
            Some((holder, _)) if *holder == self.operator => Ok(()),
            _ => Err(errors::claimed(id, CLAIM_LIFE)),
        };
        Ok(letters.iter().map(verdict).collect())
    }

    /// Marks those that succeeded as done in all their copies before offset `end`, and withdraws every claim.
    pub async fn settle(
        &self,
        partition: i32,
        letters: &[(&str, i64)],
        results: &[Result<()>],
        end: i64,
    ) -> Result<()> {
        let done = letters.iter().zip(results).filter(|(_, result)| result.is_ok());
        let done = done.map(|((id, _), _)| {
            Message::new(end.to_string()).with_key(format!("done/{partition}/{id}"))
        });
        self.write(done.chain(letters.iter().map(|(id, _)| self.note(id))).collect()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holder(log: &[(&str, bool, i64)]) -> Option<String> {
        let mut state = State::default();
        log.iter().for_each(|(key, has_value, at)| state.apply(key, has_value.then_some(1), *at));
        state.held.remove("x").map(|(holder, _)| holder)
    }

    #[test]
    fn the_first_live_claim_wins() {
        let first = ("claim/x/a", true, 0);
        assert_eq!(
            holder(&[first, ("claim/x/b", true, 29_999), ("claim/x/b", false, 29_999)]).unwrap(),
            "a"
        );
        assert_eq!(holder(&[first, ("claim/x/b", true, 30_000)]).unwrap(), "b");
        assert_eq!(holder(&[first, ("claim/x/a", false, 1), ("claim/x/b", true, 2)]).unwrap(), "b");
    }
}
