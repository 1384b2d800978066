//! Telling a broadcast consumer's application that it may have missed messages.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result, Topic};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::HandlerResult;
use crate::support::panic_text;

pub(super) type GapHook = Box<dyn Fn(Gap) -> BoxFuture<'static, HandlerResult> + Send + Sync>;

/// A [broadcast](crate::Consumer::broadcast) consumer may have missed messages of a topic.
#[derive(Clone, Debug)]
pub struct Gap {
    pub(super) topic: Topic,
    pub(super) cause: String,
}

impl Gap {
    /// The topic.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// What happened, in words.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "may have missed messages of topic `{}`: {}", self.topic, self.cause)
    }
}

/// The gaps that the hooks have yet to hear of. They outlast a subscription.
pub(super) struct Gaps {
    hooks: Vec<GapHook>,
    /// At most one for each topic.
    untold: Mutex<Vec<Gap>>,
    /// Tells of a new gap, or of new messages.
    pub changed: Notify,
    /// Why the last subscription ended.
    pub interruption: Mutex<Option<String>>,
}

impl Gaps {
    pub fn new(hooks: Vec<GapHook>) -> Self {
        Self {
            hooks,
            untold: Mutex::default(),
            changed: Notify::new(),
            interruption: Mutex::default(),
        }
    }

    /// Returns whether it is the topic's only untold one.
    pub fn add(&self, gap: Gap) -> bool {
        let mut untold = self.untold.lock();
        let is_new = untold.iter().all(|other| other.topic.name() != gap.topic.name());
        untold.extend(is_new.then_some(gap));
        self.changed.notify_one();
        is_new
    }

    pub fn has_hooks(&self) -> bool {
        !self.hooks.is_empty()
    }

    pub fn has_untold(&self) -> bool {
        !self.untold.lock().is_empty()
    }

    /// A gap leaves the list before its hooks run, so that one which opens meanwhile is told too.
    /// If this is dropped, the subscription is ending, and the next brings a gap of its own.
    pub async fn tell(&self, limit: Duration) -> Result<()> {
        loop {
            let Some(gap) = self.untold.lock().pop() else { return Ok(()) };
            for hook in &self.hooks {
                let calling = AssertUnwindSafe(async { hook(gap.clone()).await }).catch_unwind();
                let problem = match tokio::time::timeout(limit, calling).await {
                    Ok(Ok(Ok(()))) => continue,
                    Ok(Ok(Err(error))) => error.to_string(),
                    Ok(Err(panic)) => format!("it panicked: {}", panic_text(&*panic)),
                    Err(_) => format!("it timed out after {limit:?}"),
                };
                self.add(gap);
                return Err(Error::new(ErrorKind::Other, problem));
            }
        }
    }
}
