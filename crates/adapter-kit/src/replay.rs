//! Replaying a batch of dead letters.

use std::collections::HashSet;

use ferrybus_core::adapter::{DeadLetterStore, Resolution};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};

fn earlier_failed() -> Error {
    Error::new(
        ErrorKind::EarlierSendFailed,
        "not replayed, because an earlier one of its key failed",
    )
}

/// If this is a replay, delivers those whose claim succeeded, unless an earlier one of their key was
/// refused. Returns which may now be removed.
pub async fn replay_claimed(
    store: &dyn DeadLetterStore,
    batch: &[DeadLetter],
    mut claims: Vec<Result<()>>,
    resolution: Resolution,
) -> Vec<Result<()>> {
    if resolution != Resolution::Replay {
        return claims;
    }
    let (mut ours, mut held_back) = (Vec::new(), HashSet::new());
    for (letter, claim) in batch.iter().zip(&mut claims) {
        match letter.message().key() {
            key if claim.is_err() => held_back.extend(key),
            Some(key) if held_back.contains(key) => *claim = Err(earlier_failed()),
            _ => ours.push(letter.clone()),
        }
    }
    if !ours.is_empty() {
        let delivered = store.deliver(&ours).await;
        claims
            .iter_mut()
            .filter(|claim| claim.is_ok())
            .zip(delivered)
            .for_each(|(claim, result)| *claim = result);
    }
    claims
}

/// Sends in waves that have one message of each key, and gives up a key that fails.
pub async fn in_waves<'a, F>(
    batch: &'a [DeadLetter],
    is_ordered: bool,
    send: impl Fn(Vec<&'a DeadLetter>) -> F,
) -> Vec<Result<()>>
where
    F: Future<Output = Vec<Result<()>>>,
{
    let key_of = |place: usize| batch[place].message().key().filter(|_| is_ordered);
    let (mut pending, mut results) =
        (Vec::from_iter(0..batch.len()), vec![Err(earlier_failed()); batch.len()]);
    while !pending.is_empty() {
        let mut keys = HashSet::new();
        let wave = Vec::from_iter(
            pending.extract_if(.., |place| key_of(*place).is_none_or(|key| keys.insert(key))),
        );
        let sent = send(wave.iter().map(|place| &batch[*place]).collect()).await;
        for (place, result) in wave.into_iter().zip(sent) {
            if result.is_err() {
                pending.retain(|later| key_of(*later) != key_of(place));
            }
            results[place] = result;
        }
    }
    results
}
