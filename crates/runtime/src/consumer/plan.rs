//! A consumer as its builder describes it, from which the engine is made.

use ferrybus_core::adapter::{Acknowledgement, Capabilities, Delays, check_name};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result, needs_payload_codec};
use futures_util::future::BoxFuture;

use super::gaps::GapHook;
use super::routes::Routes;
use super::settings::Settings;
use crate::Bus;
use crate::codecs::no_codec;
use crate::middleware::Next;

pub(super) type Wrap = Box<dyn FnOnce(Next) -> Next + Send + Sync>;

pub(super) type Hook = Box<dyn Fn(DeadLetter) -> BoxFuture<'static, ()> + Send + Sync>;

pub(super) struct Plan {
    pub bus: Bus,
    pub group: String,
    pub routes: Routes,
    pub settings: Settings,
    pub layers: Vec<Wrap>,
    pub hooks: Vec<Hook>,
    pub gap_hooks: Vec<GapHook>,
    /// The first mistake in the description, which `start` reports.
    pub valid: Result<()>,
}

impl Plan {
    /// A broadcast consumer's messages are in its own memory, and no longer the broker's.
    pub fn capabilities(&self) -> Capabilities {
        let mut broker = self.bus.capabilities().clone();
        if self.settings.is_broadcast {
            (broker.delays, broker.acknowledgement) = (Delays::Exact, Acknowledgement::Single);
            (broker.lease, broker.max_hold) = (None, None);
        }
        broker
    }

    pub fn check(&self) -> Result<()> {
        self.valid.clone()?;
        if self.routes.routes.is_empty() {
            return Err(Error::new(ErrorKind::Config, "it has no handler; add one with `on`"));
        } else if self.settings.is_broadcast {
            check_name("consumer", &self.group).and(self.bus.capabilities().check_listeners())?;
        } else if !self.gap_hooks.is_empty() {
            let text = "it has `on_gap`, which only a `broadcast` consumer calls";
            return Err(Error::new(ErrorKind::Config, text));
        }
        for content_type in self.routes.all_content_types() {
            if needs_payload_codec(content_type.as_bytes())
                && !self.bus.codecs.iter().any(|codec| codec.applies_to(Some(content_type)))
            {
                return Err(no_codec(ErrorKind::Config, "one of its events"));
            }
        }
        self.settings.check(
            &self.capabilities(),
            self.routes.routes.iter().filter_map(|route| route.batching),
        )
    }
}
