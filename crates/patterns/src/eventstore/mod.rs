//! Keeps what happened, and derives the rest. An [`Aggregate`] turns commands into events, a
//! [`Stream`] stores them, and a [`Projection`] makes tables of them to query.

mod aggregate;
mod append;
mod error;
pub(crate) mod event;
mod keyring;
mod personal;
mod projection;
mod shared;
mod snapshot;
mod store;
mod stream;

pub use aggregate::{Aggregate, Loaded, Upcaster};
pub use error::{Conflict, WriteError};
pub use event::StoredEvent;
use ferrybus_database::Schema;
pub use keyring::Keyring;
pub use personal::{Personal, PersonalExt, Revealed};
pub use projection::{Progress, Projection, ReadModel, Tables};
pub use snapshot::Snapshots;
pub use store::EventStore;
pub use stream::{Executed, Stream, Streams};

/// The tables of events, snapshots and projections.
pub const SCHEMA: Schema = Schema::new(
    "eventstore",
    &[
        [include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")],
        [include_str!("postgres-2.sql"), ""],
    ],
);

/// The table of keys to [`Personal`] data, which may be in another database.
pub const KEYS_SCHEMA: Schema = Schema::new(
    "keys",
    &[
        [include_str!("keys-postgres-1.sql"), include_str!("keys-sqlite-1.sql")],
        [include_str!("keys-postgres-2.sql"), include_str!("keys-sqlite-2.sql")],
    ],
);
