use ferrybus_core::BoxError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// State that is derived from one stream of events. Its default is the state before the first.
pub trait Aggregate: Default + Send + Sync + 'static {
    /// The name that its streams are stored under, such as `order`.
    const NAME: &'static str;
    /// How to read events that were stored in an older shape.
    const UPCASTERS: &'static [Upcaster] = &[];

    /// What can be asked of it.
    type Command: Sync;
    /// An enum with serde's default tagging. A variant's name is stored as the event's type, and
    /// its fields as the data.
    type Event: Serialize + DeserializeOwned + Send + Sync;
    /// Why a command is refused.
    type Error: Send;

    /// Says what happens because of a command. After a conflict it is called again, on newer state.
    fn decide(&self, command: &Self::Command) -> Result<Vec<Self::Event>, Self::Error>;

    /// Takes in an event, which has happened and cannot be refused.
    fn apply(&mut self, event: &Self::Event);
}

/// Rewrites the data of one type of event from one version to the next, each time that it is read.
///
/// Every type starts at version 1, and new events are stored as one more than its last upcaster's.
#[derive(Clone, Copy, Debug)]
pub struct Upcaster {
    pub(crate) event_type: &'static str,
    pub(crate) from: u32,
    pub(crate) rewrite: fn(&mut Value) -> Result<(), BoxError>,
}

impl Upcaster {
    /// An upcaster from version `from` of a type.
    pub const fn new(
        event_type: &'static str,
        from: u32,
        rewrite: fn(&mut Value) -> Result<(), BoxError>,
    ) -> Self {
        Self { event_type, from, rewrite }
    }
}

/// An aggregate as of one version of its stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded<A> {
    /// Its state.
    pub state: A,
    /// How many events are in it. A stream that does not exist is at 0.
    pub version: u64,
}
