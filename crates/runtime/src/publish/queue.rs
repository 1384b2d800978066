//! Decides which messages go out together. It does no I/O.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::hash::BuildHasher;

use bytes::Bytes;
use ferrybus_core::adapter::Capabilities;
use ferrybus_core::{Error, ErrorKind, Message, Result};
use foldhash::{HashMap, HashSet};

pub(super) fn earlier_send_failed(cause: &Error) -> Error {
    let text = format!("not sent, because an earlier message with this key failed: {cause}");
    Error::new(ErrorKind::EarlierSendFailed, text)
}

/// Messages in call order, each with whatever waits for its result.
pub(super) struct SendQueue<T> {
    ordered: bool,
    limits: Capabilities,
    waiting: VecDeque<Queued<T>>,
    /// The messages of a key that would hold up other keys step aside, by its hash.
    aside: HashMap<u64, VecDeque<Queued<T>>>,
    next_number: u64,
    /// Hashes of the keys that are in a batch under way. A collision only costs a wait.
    busy: HashSet<u64>,
    /// Those of them whose batch is being sent again, which may take long.
    stalled: HashSet<u64>,
    /// For each key that failed, the number of the first message that was queued after that.
    failed: HashMap<Bytes, (u64, Error)>,
}

struct Queued<T> {
    number: u64,
    message: Message,
    caller: T,
}

pub(super) struct Batch<T> {
    pub messages: Vec<Message>,
    pub callers: Vec<T>,
    keys: HashSet<u64>,
}

impl<T> Batch<T> {
    fn new() -> Self {
        Self { messages: Vec::new(), callers: Vec::new(), keys: HashSet::default() }
    }
}

impl<T> SendQueue<T> {
    pub fn new(ordered: bool, limits: Capabilities) -> Self {
        let (waiting, aside, busy, stalled, failed) = Default::default();
        Self { ordered, limits, waiting, aside, next_number: 0, busy, stalled, failed }
    }

    pub fn push(&mut self, message: Message, caller: T) {
        self.waiting.push_back(Queued { number: self.next_number, message, caller });
        self.next_number += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.aside.is_empty()
    }

    fn all(&self) -> impl Iterator<Item = &Queued<T>> {
        self.waiting.iter().chain(self.aside.values().flatten())
    }

    pub fn callers(&self) -> impl Iterator<Item = &T> {
        self.all().map(|queued| &queued.caller)
    }

    /// Takes out the messages that `check` fails, wherever they wait, and the later ones of their keys.
    pub fn remove_failing(
        &mut self,
        check: impl Fn(&T) -> Result<()>,
        mut refuse: impl FnMut(Message, T, Error),
    ) {
        if self.callers().all(|caller| check(caller).is_ok()) {
            return;
        }
        // Those that stepped aside do so again when their turn comes.
        let mut all = std::mem::take(&mut self.waiting);
        all.extend(self.aside.drain().flat_map(|(_, line)| line));
        all.make_contiguous().sort_by_key(|queued| queued.number);
        let mut causes = HashMap::<Bytes, Error>::default();
        for queued in all {
            let key = queued.message.key().filter(|_| self.ordered);
            let error = match (key.and_then(|key| causes.get(key)), check(&queued.caller)) {
                (None, Ok(())) => {
                    self.waiting.push_back(queued);
                    continue;
                }
                (Some(cause), Ok(())) => earlier_send_failed(cause),
                (_, Err(error)) => {
                    key.into_iter().for_each(|key| drop(causes.insert(key.clone(), error.clone())));
                    error
                }
            };
            refuse(queued.message, queued.caller, error);
        }
    }

    /// Takes the longest run from the front that may be sent now. Messages that fail `check`, or
    /// are behind a failure of their key, go to `refuse`.
    pub fn next_batch(
        &mut self,
        check: impl Fn(&Message, &T) -> Result<()>,
        go_together: impl Fn(&T, &T) -> bool,
        mut refuse: impl FnMut(Message, T, Error),
    ) -> Option<Batch<T>> {
        let mut batch = Batch::new();
        let mut bytes = 0;
        while let Some(Queued { number, message, caller }) = self.waiting.front() {
            let key = self.key_of(message);
            let in_the_way = if self.limits.keeps_batch_order { &self.stalled } else { &self.busy };
            if let Some(key) = key.filter(|key| in_the_way.contains(key)) {
                self.aside.entry(key).or_default().extend(self.waiting.pop_front());
                continue;
            }
            let verdict = self.check_key(*number, message).and_then(|()| check(message, caller));
            if verdict.is_ok() {
                bytes += message.size();
                let full = batch.messages.len() >= self.limits.max_batch_messages
                    || bytes > self.limits.max_batch_bytes;
                if batch.callers.first().is_some_and(|first| full || !go_together(first, caller)) {
                    break;
                }
                if let Some(key) = key {
                    if self.busy.insert(key) {
                        batch.keys.insert(key);
                    } else if !batch.keys.contains(&key) {
                        break;
                    }
                }
            }
            let Queued { message, caller, .. } = self.waiting.pop_front()?;
            match verdict {
                Ok(()) => {
                    batch.messages.push(message);
                    batch.callers.push(caller);
                }
                Err(error) => {
                    if error.kind() != ErrorKind::EarlierSendFailed {
                        self.fail_key(&message, &error);
                    }
                    key.into_iter().for_each(|key| self.call_back(key));
                    refuse(message, caller, error);
                }
            }
        }
        if self.is_empty() {
            self.failed.clear();
        }
        (!batch.messages.is_empty()).then_some(batch)
    }

    fn key_of(&self, message: &Message) -> Option<u64> {
        message.key().filter(|_| self.ordered).map(|key| self.busy.hasher().hash_one(key))
    }

    /// Splits a batch into the messages that are finished and those to send `again`, which keep their keys.
    pub fn split(&mut self, batch: Batch<T>, again: &[bool]) -> (Batch<T>, Batch<T>) {
        let (mut finished, mut rest) = (Batch { keys: batch.keys, ..Batch::new() }, Batch::new());
        for ((message, caller), again) in batch.messages.into_iter().zip(batch.callers).zip(again) {
            rest.keys.extend(self.key_of(&message).filter(|_| *again));
            let part = if *again { &mut rest } else { &mut finished };
            part.messages.push(message);
            part.callers.push(caller);
        }
        finished.keys.retain(|key| !rest.keys.contains(key));
        self.stalled.extend(&rest.keys);
        (finished, rest)
    }

    /// Frees a batch's keys. Those that failed take their queued messages with them.
    pub fn finish(&mut self, batch: &Batch<T>, results: &[Result<()>]) {
        for key in &batch.keys {
            self.busy.remove(key);
            self.stalled.remove(key);
        }
        // The key that has waited longest ends up first, whatever the order of the hashes.
        let waiting_since = |key: &u64| Some((self.aside.get(key)?.front()?.number, *key));
        let lines = BTreeSet::from_iter(batch.keys.iter().filter_map(waiting_since));
        lines.into_iter().rev().for_each(|(_, key)| self.call_back(key));
        for (message, result) in batch.messages.iter().zip(results) {
            if let Err(error) = result {
                self.fail_key(message, error);
            }
        }
    }

    /// Puts as many of a free key's messages first as a batch may hold, ahead of the key's later ones.
    fn call_back(&mut self, key: u64) {
        let Entry::Occupied(mut line) = self.aside.entry(key) else { return };
        let count = if self.limits.keeps_batch_order { line.get().len() } else { 1 };
        line.get_mut().drain(..count).rev().for_each(|next| self.waiting.push_front(next));
        if line.get().is_empty() {
            line.remove();
        }
    }

    fn fail_key(&mut self, message: &Message, error: &Error) {
        if let Some(key) = message.key().filter(|_| self.ordered) {
            self.failed.insert(key.clone(), (self.next_number, error.clone()));
        }
    }

    fn check_key(&self, number: u64, message: &Message) -> Result<()> {
        match message.key().and_then(|key| self.failed.get(key)) {
            Some((until, cause)) if number < *until => Err(earlier_send_failed(cause)),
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
        assert_eq!(first.callers, [0, 2]);
        queue.finish(&first, &[Err(Error::new(ErrorKind::Other, "refused")), Ok(())]);
        queue.push(Message::new("payload").with_key("a"), 4);
        assert_eq!(take(&mut queue, &mut refused).unwrap().callers, [4]);
        assert_eq!(refused, [1, 3]);
    }

    #[test]
    fn with_one_message_of_a_key_in_a_batch_other_keys_go_ahead() {
        let mut queue = queue("aaabbbc", |limits| limits.keeps_batch_order = false);
        let mut waves = Vec::new();
        while let Some(mut batch) = take(&mut queue, &mut vec![]) {
            assert!(take(&mut queue, &mut vec![]).is_none());
            if waves.is_empty() {
                queue.push(Message::new("payload").with_key("a"), 7);
            }
            queue.finish(&batch, &vec![Ok(()); batch.callers.len()]);
            batch.callers.sort();
            waves.push(batch.callers);
        }
        assert_eq!(waves, [&[0, 3, 6][..], &[1, 4], &[2, 5], &[7]]);
    }

    #[test]
    fn a_key_that_is_sent_again_holds_up_no_other() {
        let mut queue = queue("abaab", |limits| limits.max_batch_messages = 2);
        let first = take(&mut queue, &mut vec![]).unwrap();
        let (finished, again) = queue.split(first, &[true, false]);
        queue.finish(&finished, &[Ok(())]);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [4]);
        queue.finish(&again, &[Ok(())]);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [2, 3]);
    }

    #[test]
    fn a_message_that_expires_takes_only_the_later_ones_of_its_key() {
        let mut queue = queue("aaaab", |limits| limits.keeps_batch_order = false);
        let (first, mut refused) = (take(&mut queue, &mut vec![]).unwrap(), Vec::new());
        let expired = Error::new(ErrorKind::Timeout, "expired");
        let check = |number: &usize| if *number == 2 { Err(expired.clone()) } else { Ok(()) };
        queue.remove_failing(check, |_, number, error| refused.push((number, error.kind())));
        assert_eq!(refused, [(2, ErrorKind::Timeout), (3, ErrorKind::EarlierSendFailed)]);
        assert!(take(&mut queue, &mut vec![]).is_none());
        queue.finish(&first, &[Ok(()), Ok(())]);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [1]);
    }

    #[test]
    fn a_message_over_the_batch_size_goes_alone() {
        let mut queue = queue("ab", |limits| limits.max_batch_bytes = 1);
        assert_eq!(take(&mut queue, &mut vec![]).unwrap().callers, [0]);
    }
}
