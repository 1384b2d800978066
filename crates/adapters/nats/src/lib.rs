//! The NATS JetStream adapter of ferrybus, and the example of `docs/adapters.md`.
//!
//! It uses only public API: the kit makes an adapter of its `QueueBroker`, `Queue` and `VersionedStore`.

mod connection;
mod listener;
mod order;
mod peek;
mod queue;
mod records;
mod stream;
mod topology;
mod wire;

pub use topology::JetStream;

/// NATS 2.11 or later, at `nats://USER:PASSWORD@HOST:PORT[,HOST:PORT]`, or at `natss://` with TLS.
pub type Nats = ferrybus_adapter_kit::QueueAdapter<JetStream>;
