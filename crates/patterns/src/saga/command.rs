use std::fmt;

use ferrybus_core::IntegrationEvent;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A request to one service. It travels as an integration event, on a topic with one group.
pub trait Command: IntegrationEvent {
    /// What the service answers when it has done it, as JSON. It is often `()`.
    type Done: Serialize + DeserializeOwned + Send;
    /// What it answers when it will not.
    type Refusal: Serialize + DeserializeOwned + Send;
}

/// A participant's answer. A transient error is no answer: the handler returns it as an error.
#[non_exhaustive]
pub enum Reply<C: Command> {
    /// It took effect.
    Done(C::Done),
    /// It had no effect that needs undoing.
    Refused(C::Refusal),
    /// It has been taken on, and [`Participant::answer`](crate::saga::Participant::answer) will
    /// tell the outcome. The step's timeout must allow for that.
    Later,
}

impl<C: Command> fmt::Debug for Reply<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Done(_) => "Done(..)",
            Self::Refused(_) => "Refused(..)",
            Self::Later => "Later",
        })
    }
}
