//! What the adapters of this workspace share. It is no part of the API, and changes freely.
//!
//! Most of it serves brokers that lend messages one by one for a time, as SQS and Pub/Sub do. Such
//! an adapter implements [`Queue`], and gets its subscription and its dead-letter scan from here.

mod attributes;
mod in_flight;
mod lookup;
mod queue;
mod replay;
mod scan;
mod spool;
mod store;
mod subscriber_check;
mod subscription;
mod targeted;
mod tls;
#[cfg(feature = "rustls")]
mod tls_client;

use std::net::IpAddr;

pub use attributes::{AttributeRules, EncodedMessage, TARGET, decode_attributes, decode_verbatim};
pub use lookup::{found, hashed_name, is_hashed, permitted, unless};
pub use queue::{Envelope, Queue, QueueSender, ReceivedMessage, in_chunks, native_key};
pub use replay::{in_waves, replay_claimed};
pub use scan::QueueScan;
pub use spool::Spool;
pub use store::QueueDeadLetters;
pub use subscriber_check::SubscriberCheck;
pub use subscription::{GroupQueues, QueueSettings, QueueSubscription};
pub use targeted::TargetedSender;
pub use tls::{Pems, TlsFiles};
#[cfg(feature = "rustls")]
pub use tls_client::{TlsClient, is_certificate_error};

/// Whether this is `http://HOST[:PORT]` or `https://HOST[:PORT]`, and so safe to show.
pub fn is_endpoint(uri: &http::Uri) -> bool {
    matches!(uri.scheme_str(), Some("http" | "https"))
        && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        && uri.path_and_query().is_none_or(|rest| rest == "/")
}

/// Whether it is on this machine, where no cloud credentials are looked for.
pub fn is_loopback(uri: &http::Uri) -> bool {
    is_loopback_host(uri.host().unwrap_or_default())
}

/// Whether this name or address is of this machine. No name is looked up.
pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
