//! The visibility timeout, and what follows from it.

use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, Capabilities, Delays};

/// The times by which a [`Queue`](crate::Queue) is used.
#[derive(Clone, Copy, Debug)]
pub struct QueueSettings {
    /// How long a message stays hidden after a fetch or a renewal, in whole seconds.
    pub visibility_timeout: Duration,
    /// The longest delay that the runtime asks of one retry.
    pub longest_delay: Duration,
}

impl QueueSettings {
    /// Takes the URL's `lease` option. The default lets a dead instance's work move on within 30 s.
    pub fn take(url: &mut BrokerUrl, longest_delay: Duration) -> Result<Self> {
        let lease =
            url.take_duration("lease", Duration::from_secs(5)..=Duration::from_secs(600))?;
        Ok(Self {
            visibility_timeout: Duration::from_secs(lease.map_or(20, |lease| lease.as_secs())),
            longest_delay,
        })
    }

    /// The capabilities that follow from these settings.
    pub fn capabilities(self, system: &'static str) -> Capabilities {
        let mut capabilities = Capabilities::new(system);
        capabilities.delays = Delays::UpTo(self.longest_delay);
        capabilities.lease = Some(self.lease());
        capabilities
    }

    /// A younger timeout is not renewed, so a message that is handled quickly costs no request.
    pub(crate) fn youngest(self) -> Duration {
        self.visibility_timeout / 5
    }

    /// How long every message stays hidden after a renewal, with a margin for the time in transit.
    fn lease(self) -> Duration {
        self.visibility_timeout - self.youngest() - self.visibility_timeout / 10
    }
}
