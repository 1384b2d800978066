//! Azure Service Bus. A group is a subscription, and a key is a session.

mod credentials;
mod locks;
mod management;
mod peek;
pub(crate) mod sessions;
mod status;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{QueueSettings, TlsClient, TlsFiles, is_endpoint};
use ferrybus_core::Result;
use ferrybus_core::adapter::BrokerUrl;
use ferrybus_core::adapter::errors::bad_url;
use http::Uri;

pub(crate) use self::credentials::Credentials;
pub(crate) use self::locks::Locks;
use self::management::ServiceBus;
pub(crate) use self::tokens::Tokens;
use crate::admin::Admin;
use crate::connection::{Login, Peer};

/// A scan holds messages for three leases, and a lock lasts five minutes at most.
const LONGEST_LEASE: Duration = Duration::from_secs(100);
/// With its properties and a failure record, this fits the standard tier's 256 KiB.
const DEFAULT_MESSAGE_BYTES: usize = 200 << 10;
const MOST_MESSAGE_BYTES: usize = 64 << 20;

pub(crate) fn open(
    url: &mut BrokerUrl,
    settings: QueueSettings,
) -> Result<(Arc<Peer>, Arc<dyn Admin>)> {
    let credentials = Credentials::read(url.address(), std::env::var(credentials::VARIABLE).ok())?;
    let max_message_bytes = url.take("max_message_bytes")?.unwrap_or(DEFAULT_MESSAGE_BYTES);
    let management = url.take::<Uri>("management")?;
    if settings.visibility_timeout > LONGEST_LEASE {
        return Err(bad_url(format_args!("option `lease` must be {LONGEST_LEASE:?} or less")));
    } else if !(1024..=MOST_MESSAGE_BYTES).contains(&max_message_bytes) {
        return Err(bad_url(format_args!(
            "option `max_message_bytes` must be from 1024 to {MOST_MESSAGE_BYTES}"
        )));
    } else if management.as_ref().is_some_and(|uri| !is_endpoint(uri) || !credentials.is_emulator) {
        return Err(bad_url(
            "option `management` is for the emulator, and must be `http://HOST:PORT`",
        ));
    }
    let (host, is_emulator) = (credentials.host.clone(), credentials.is_emulator);
    let base = match management {
        Some(uri) => uri.to_string().trim_end_matches('/').to_owned(),
        None if is_emulator => format!("http://{host}:5300"),
        None => format!("https://{host}"),
    };
    let port = credentials.port.unwrap_or(if is_emulator { 5672 } else { 5671 });
    let tls = (!is_emulator).then(|| TlsClient::new(TlsFiles::default()));
    let admin =
        ServiceBus::new(base, credentials.clone(), url.names(), settings, max_message_bytes)?;
    // Locks, and not the connection, hold the messages. Microsoft's clients allow this much silence.
    let peer = Peer::new(host, port, tls, Login::Tokens(credentials), Duration::from_secs(60));
    Ok((peer, Arc::new(admin)))
}
