use crate::{Codec, Topic};

/// A named, versioned contract between services. Implement it with the derive of the same name.
///
/// Its payload is JSON unless it names another [`Codec`], so it also derives serde's traits.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an integration event",
    note = "derive `IntegrationEvent` for it; a domain event must be translated into one before it is published"
)]
pub trait IntegrationEvent: Sized + Send + 'static {
    /// The event's type on the wire, such as `order.placed`.
    const NAME: &'static str;
    /// Raised for a change that older consumers cannot read.
    const VERSION: u32 = 1;
    /// Where the event is published.
    const TOPIC: &'static Topic;
    /// How the event becomes a payload.
    type Codec: Codec<Self>;

    /// The key, which an ordered topic requires.
    fn key(&self) -> Option<String> {
        None
    }
}

/// A fact inside one service. It is dispatched in-process and never reaches a broker.
pub trait DomainEvent: Send + Sync + 'static {}
