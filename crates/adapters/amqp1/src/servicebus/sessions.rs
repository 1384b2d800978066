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
use crate::feed::Feed;
use crate::inlet::Inlet;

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

pub(super) fn begin(feed: &Arc<Feed>) {
    for _ in 0..SEEKERS {
        tokio::spawn(feed.closing.clone().run_until_cancelled_owned(seek(Arc::downgrade(feed))));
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

async fn seek(weak: Weak<Feed>) -> Option<()> {
    let (peer, address) =
        weak.upgrade().map(|feed| (feed.outlet.peer.clone(), feed.outlet.address.clone()))?;
    loop {
        if !weak.upgrade().map(|feed| feed.wants_more() && feed.inlets().len() < MOST_SESSIONS)? {
            sleep(TICK).await;
            continue;
        }
        match next_session(&peer, &address).await {
            Ok((session, receiver)) => {
                let feed = weak.upgrade()?;
                feed.set_trouble(None);
                let keeping = keep(weak.clone(), feed.add(receiver, None), session);
                tokio::spawn(feed.closing.clone().run_until_cancelled_owned(keeping));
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

async fn keep(weak: Weak<Feed>, inlet: Arc<Inlet>, session: String) -> Option<()> {
    let (taken, mut renewed) = (Instant::now(), Instant::now());
    loop {
        sleep(TICK).await;
        let feed = weak.upgrade()?;
        if inlet.pause_if_idle(|idle| {
            idle.map_or(taken.elapsed() > FIRST_MESSAGE, |idle| idle > LINGER)
        }) {
            feed.remove(&inlet).await;
            return None;
        } else if renewed.elapsed() > feed.settings.visibility_timeout / 5 {
            let (asked, limit) = (Instant::now(), renewed + feed.settings.visibility_timeout / 2);
            let renewal =
                timeout_at(limit.into(), feed.locks.as_ref()?.renew_session(&inlet, &session));
            match renewal.await.unwrap_or_else(|late| Err(broken(late))) {
                Ok(()) => renewed = asked,
                Err(error) if error.is_temporary() && Instant::now() < limit => sleep(LINGER).await,
                Err(error) => {
                    inlet.fail(error.context("cannot renew the lock of a session"));
                    feed.wake();
                    return None;
                }
            }
        }
    }
}
