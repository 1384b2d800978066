//! Taking the sessions of an ordered topic, one link each, and letting each go when it runs dry.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fe2o3_amqp::Receiver;
use fe2o3_amqp::types::definitions::Fields;
use fe2o3_amqp::types::messaging::Source;
use fe2o3_amqp::types::primitives::{Symbol, Value};
use ferrybus_core::{ErrorKind, Result};
use tokio::time::{sleep, timeout_at};

use crate::connection::{Attached, Peer};
use crate::errors::{broken, unavailable};
use crate::link_receiver::LinkReceiver;
use crate::queue::AmqpQueue;

const FILTER: &str = "com.microsoft:session-filter";
const MOST_SESSIONS: usize = 256;
/// How many ask for the next free session at once.
const SEEKERS: usize = 4;
/// How long Service Bus holds such a request, in milliseconds. It is less than our patience.
const SEEK_MILLIS: u32 = 5000;
const FIRST_MESSAGE: Duration = Duration::from_secs(2);
/// How long an empty session is kept. Its last settlement lands in this time.
const LINGER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(50);
const ERROR_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn begin(queue: &Arc<AmqpQueue>) {
    for _ in 0..SEEKERS {
        tokio::spawn(queue.closing.clone().run_until_cancelled_owned(seek(Arc::downgrade(queue))));
    }
}

async fn next_session(peer: &Peer, address: &str) -> Result<(String, Attached<Receiver>)> {
    let source =
        Source::builder().address(address).add_to_filter_using_legacy_format(FILTER, Value::Null);
    let properties = Fields::from_iter([("com.microsoft:timeout".into(), SEEK_MILLIS.into())]);
    let receiver = peer.receiver(source.build(), properties).await?;
    let filters = receiver.link.source().as_ref().and_then(|source| source.filter.as_ref());
    let answer = match filters.and_then(|filters| filters.get(&Symbol::from(FILTER))) {
        Some(Value::Described(described)) => Some(&described.value),
        answer => answer,
    };
    let Some(Value::String(session)) = answer else {
        return Err(unavailable("it named no session"));
    };
    Ok((session.clone(), receiver))
}

async fn seek(weak: Weak<AmqpQueue>) -> Option<()> {
    let (peer, address) =
        weak.upgrade().map(|queue| (queue.sender.peer.clone(), queue.sender.address.clone()))?;
    loop {
        if !weak.upgrade().map(|queue| queue.wants_more() && queue.links().len() < MOST_SESSIONS)? {
            sleep(TICK).await;
            continue;
        }
        match next_session(&peer, &address).await {
            Ok((session, receiver)) => {
                let queue = weak.upgrade()?;
                queue.set_trouble(None);
                let keeping = keep(weak.clone(), queue.add(receiver, None), session);
                tokio::spawn(queue.closing.clone().run_until_cancelled_owned(keeping));
            }
            // No session has messages.
            Err(error) if error.kind() == ErrorKind::Timeout => weak.upgrade()?.set_trouble(None),
            Err(error) => {
                weak.upgrade()?.set_trouble(Some(error));
                sleep(ERROR_PAUSE).await;
            }
        }
    }
}

async fn keep(weak: Weak<AmqpQueue>, link: Arc<LinkReceiver>, session: String) -> Option<()> {
    let (taken, mut renewed) = (Instant::now(), Instant::now());
    loop {
        sleep(TICK).await;
        let queue = weak.upgrade()?;
        if link.pause_if_idle(|idle| {
            idle.map_or(taken.elapsed() > FIRST_MESSAGE, |idle| idle > LINGER)
        }) {
            queue.remove(&link).await;
            return None;
        } else if renewed.elapsed() > queue.settings.visibility_timeout / 5 {
            let (asked, limit) = (Instant::now(), renewed + queue.settings.visibility_timeout / 2);
            let renewal =
                timeout_at(limit.into(), queue.locks.as_ref()?.renew_session(&link, &session));
            match renewal.await.unwrap_or_else(|late| Err(broken(late))) {
                Ok(()) => renewed = asked,
                Err(error) if error.is_temporary() && Instant::now() < limit => sleep(LINGER).await,
                Err(error) => {
                    link.fail(error.context("cannot renew the lock of a session"));
                    queue.wake();
                    return None;
                }
            }
        }
    }
}
