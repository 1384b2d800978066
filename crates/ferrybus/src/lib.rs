//! Write events and handlers once, and get the same guarantees on every message broker: nothing
//! lost, order per key, retries with backoff, and dead letters that you can replay.
//!
//! ```
//! use ferrybus::{Context, HandlerResult, IntegrationEvent, Topic};
//! use serde::{Deserialize, Serialize};
//!
//! const ORDERS: Topic = Topic::ordered("orders");
//!
//! #[derive(Serialize, Deserialize, IntegrationEvent)]
//! #[event(name = "order.placed", topic = ORDERS, key = order_id)]
//! struct OrderPlaced {
//!     order_id: String,
//! }
//!
//! async fn reserve(order: OrderPlaced, _cx: Context) -> HandlerResult {
//!     println!("reserving stock for {}", order.order_id);
//!     Ok(())
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> ferrybus::Result<()> {
//! let bus = ferrybus::connect("memory://").await?;
//! let inventory = bus.consumer("inventory").on(reserve).max_messages(1).start().await?;
//! bus.publish(&OrderPlaced { order_id: "1001".into() }).await?;
//! inventory.stopped().await;
//! # Ok(())
//! # }
//! ```
//!
//! Each broker is a feature: `sqlite`, `postgres`, `kafka`, `rabbitmq`, `sqs`, `kinesis`,
//! `pubsub`, `amqp1` and `nats`.
//! [`connect`] picks one by its URL. The features `outbox`, `inbox`, `idempotency`, `schedule`,
//! `saga` and `eventstore` add those patterns, on the databases that `sqlite` and `postgres` turn on. `testkit`
//! helps to test what you build with them. `schema` describes events to other teams, and
//! `opentelemetry_0_33` joins spans into traces. `avro` and `protobuf` add those codecs, with a schema
//! registry. `kafka-oidc`, `kafka-msk` and `kafka-google` add the logins of managed Kafka.
//!
//! The compiler keeps domain events off the broker:
//!
//! ```compile_fail,E0277
//! #[derive(ferrybus::DomainEvent)]
//! struct StockCounted;
//!
//! fn announce(bus: &ferrybus::Bus) {
//!     drop(bus.publish(&StockCounted));
//! }
//! ```
//!
//! It also asks for a key on an ordered topic:
//!
//! ```compile_fail,E0080
//! const ORDERS: ferrybus::Topic = ferrybus::Topic::ordered("orders");
//!
//! #[derive(serde::Serialize, serde::Deserialize, ferrybus::IntegrationEvent)]
//! #[event(name = "order.placed", topic = ORDERS)]
//! struct OrderPlaced;
//! ```

mod schemes;

pub use bytes::Bytes;
#[cfg(feature = "amqp1")]
pub use ferrybus_amqp1::Amqp1;
pub use ferrybus_core::adapter::{Counts, Peeked};
#[doc(hidden)]
pub use ferrybus_core::escape_controls;
pub use ferrybus_core::{
    BoxError, Cause, Codec, DeadLetter, DomainEvent, Error, ErrorKind, FailedAttempt, FailureKind,
    FailureRecord, Filter, Headers, IntegrationEvent, Json, Message, Order, PayloadCodec, RawBytes,
    Result, RetryPolicy, Summary, Topic, adapter, format,
};
#[cfg(feature = "kafka")]
pub use ferrybus_kafka::{Kafka, KafkaBuilder};
#[cfg(feature = "kinesis")]
pub use ferrybus_kinesis::Kinesis;
pub use ferrybus_macros::{DomainEvent, IntegrationEvent};
pub use ferrybus_memory::Memory;
#[cfg(feature = "nats")]
pub use ferrybus_nats::Nats;
#[cfg(feature = "pubsub")]
pub use ferrybus_pubsub::PubSub;
#[cfg(feature = "rabbitmq")]
pub use ferrybus_rabbitmq::{RabbitMq, RabbitMqBuilder};
pub use ferrybus_runtime::{
    Answer, Audit, AuditFile, AuditRecord, Batch, BatchResult, Bus, Call, Component, Consumer,
    Context, DeadLetters, Dispatcher, DomainHandler, Gap, GroupStatus, Handler, HandlerError,
    HandlerResult, Health, Incoming, Outgoing, Publish, Request, RequestError, ResultExt,
    RunningConsumer, RunningService, Scan, Selection, Service, Stop, Unhandled, middleware,
    shutdown_signal,
};
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use ferrybus_sql::Sql;
#[cfg(feature = "sqs")]
pub use ferrybus_sqs::Sqs;
pub use schemes::{connect, missing_feature, register_scheme};

#[cfg(feature = "eventstore")]
#[doc(inline)]
pub use ferrybus_patterns::eventstore;
#[cfg(feature = "idempotency")]
#[doc(inline)]
pub use ferrybus_patterns::idempotency;
#[cfg(feature = "inbox")]
#[doc(inline)]
pub use ferrybus_patterns::inbox;
#[cfg(feature = "outbox")]
#[doc(inline)]
pub use ferrybus_patterns::outbox;
#[cfg(feature = "saga")]
#[doc(inline)]
pub use ferrybus_patterns::saga;
#[cfg(feature = "schedule")]
#[doc(inline)]
pub use ferrybus_patterns::schedule;
#[cfg(any(feature = "avro", feature = "protobuf"))]
#[doc(inline)]
pub use ferrybus_registry as registry;
#[cfg(feature = "schema")]
#[doc(inline)]
pub use ferrybus_schema as schema;
#[cfg(feature = "testkit")]
#[doc(inline)]
pub use ferrybus_testkit as testkit;
#[cfg(any(feature = "idempotency", feature = "inbox", feature = "outbox"))]
#[doc(inline)]
pub use sqlx;

/// Logging in to Kafka with tokens.
#[cfg(feature = "kafka")]
pub mod oauth {
    #[cfg(feature = "kafka-google")]
    pub use ferrybus_kafka::Google;
    #[cfg(feature = "kafka-msk")]
    pub use ferrybus_kafka::MskIam;
    #[cfg(feature = "kafka-oidc")]
    pub use ferrybus_kafka::Oidc;
    pub use ferrybus_kafka::{Token, TokenProvider};
}

/// The databases that the patterns run on, and their migrations.
#[cfg(any(feature = "idempotency", feature = "inbox", feature = "outbox"))]
pub mod database {
    #[cfg(feature = "postgres")]
    #[doc(inline)]
    pub use ferrybus_database::connect_postgres;
    #[doc(inline)]
    pub use ferrybus_database::{Database, Dialect, Schema, connect};
}
