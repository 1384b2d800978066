//! Decides which messages go out together. It does no I/O.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use bytes::Bytes;
use ferrybus_core::adapter::Capabilities;
use ferrybus_core::{Error, ErrorKind, Message, Result};
use foldhash::{HashMap, HashSet};

/// Messages in call order, each with whatever waits for its result.
pub(super) struct SendQueue<T> {
    ordered: bool,
    limits: Capabilities,
    waiting: VecDeque<(Message, T)>,
    /// How many messages have left `waiting`: the number of the one at its front.
    taken: u64,
    /// Hashes of the keys that are in a batch under way. A collision only costs a wait.
    busy: HashSet<u64>,
    /// For each key that failed, the number of the first message that was queued after that.
    failed: HashMap<Bytes, (u64, Error)>,
}

pub(super) struct Batch<T> {
    pub messages: Vec<Message>,
    pub callers: Vec<T>,
    keys: HashSet<u64>,
}

impl<T> SendQueue<T> {
    pub fn new(ordered: bool, limits: Capabilities) -> Self {
        let (waiting, busy, failed) = Default::default();
        Self { ordered, limits, waiting, taken: 0, busy, failed }
    }

    pub fn push(&mut self, message: Message, caller: T) {
        self.waiting.push_back((message, caller));
    }

    pub fn front(&self) -> Option<&T> {
        self.waiting.front().map(|(_, caller)| caller)
    }

    /// Takes the longest run from the front that may be sent now. Messages that fail `check`, or
    /// are behind a failure of their key, go to `refuse`.
    pub fn next_batch(
        &mut self,
        check: impl Fn(&Message, &T) -> Result<()>,
        go_together: impl Fn(&T, &T) -> bool,
        mut refuse: impl FnMut(Message, T, Error),
    ) -> Option<Batch<T>> {
        let mut batch =
            Batch { messages: Vec::new(), callers: Vec::new(), keys: HashSet::default() };
        let mut bytes = 0;
        while let Some((message, caller)) = self.waiting.front() {
            let verdict = self.check_key(message).and_then(|()| check(message, caller));
            if verdict.is_ok() {
                bytes += message.size();
                let full = batch.messages.len() >= self.limits.max_batch_messages
                    || bytes > self.limits.max_batch_bytes;
                if batch.callers.first().is_some_and(|first| full || !go_together(first, caller)) {
                    break;
                }
                if let Some(key) = message.key().filter(|_| self.ordered) {
                    let key = self.busy.hasher().hash_one(key);
                    if self.busy.insert(key) {
                        batch.keys.insert(key);
                    } else if !(self.limits.keeps_batch_order && batch.keys.contains(&key)) {
                        break;
                    }
                }
            }
            let (message, caller) = self.waiting.pop_front()?;
            self.taken += 1;
            match verdict {
                Ok(()) => {
                    batch.messages.push(message);
                    batch.callers.push(caller);
                }
                Err(error) => {
                    if error.kind() != ErrorKind::EarlierSendFailed {
                        self.fail_key(&message, &error);
                    }
                    refuse(message, caller, error);
                }
            }
        }
        if self.waiting.is_empty() {
            self.failed.clear();
        }
        (!batch.messages.is_empty()).then_some(batch)
    }

    /// Frees a batch's keys. Those that failed take their queued messages with them.
    pub fn finish(&mut self, batch: &Batch<T>, results: &[Result<()>]) {
        for key in &batch.keys {
            self.busy.remove(key);
        }
        for (message, result) in batch.messages.iter().zip(results) {
            if let Err(error) = result {
                self.fail_key(message, error);
            }
        }
    }

    fn fail_key(&mut self, message: &Message, error: &Error) {
        if let Some(key) = message.key().filter(|_| self.ordered) {
            self.failed
                .insert(key.clone(), (self.taken + self.waiting.len() as u64, error.clone()));
        }
    }

    fn check_key(&self, message: &Message) -> Result<()> {
        match message.key().and_then(|key| self.failed.get(key)) {
            Some((until, cause)) if self.taken < *until => Err(Error::new(
                ErrorKind::EarlierSendFailed,
                format!("not sent, because an earlier message with this key failed: {cause}"),
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(keys: &str, adjust: impl FnOnce(&mut Capabilities)) -> SendQueue<usize> {
        let mut limits = Capabilities::new("test");
        adjust(&mut limits);
        let mut queue = SendQueue::new(true, limits);
        for (number, key) in keys.chars().enumerate() {
            queue.push(Message::new("payload").with_key(key.to_string()), number);
        }
        queue
    }

    fn take(queue: &mut SendQueue<usize>, refused: &mut Vec<usize>) -> Option<Batch<usize>> {
        queue.next_batch(|_, _| Ok(()), |_, _| true, |_, number, _| refused.push(number))
    }

    #[test]
    fn a_key_is_in_one_batch_at_a_time() {
        let mut queue = queue("aabca", |limits| limits.max_batch_messages = 3);
        let first = take(&mut queue, &mut vec![]).unwrap();
        assert_eq!(first.callers, [0, 1, 2]);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [3]);
        assert!(take(&mut queue, &mut vec![]).is_none());
        queue.finish(&first, &[Ok(()), Ok(()), Ok(())]);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [4]);
    }

    #[test]
    fn a_failure_takes_its_keys_queued_messages_but_not_later_ones() {
        let mut queue = queue("aaba", |limits| limits.keeps_batch_order = false);
        let mut refused = Vec::new();
        let first = take(&mut queue, &mut refused).unwrap();
        assert_eq!(first.callers, [0]);
        queue.finish(&first, &[Err(Error::new(ErrorKind::Other, "refused"))]);
        queue.push(Message::new("payload").with_key("a"), 4);
        assert_eq!(take(&mut queue, &mut refused).unwrap().callers, [2, 4]);
        assert_eq!(refused, [1, 3]);
    }

    #[test]
    fn a_message_over_the_batch_size_goes_alone() {
        let mut queue = queue("ab", |limits| limits.max_batch_bytes = 1);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [0]);
    }
}
