//! Claims-based security: a connection puts a token for each entity that it uses, and keeps it fresh.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ferrybus_adapter_kit::found;
use ferrybus_core::Result;
use ferrybus_core::adapter::unix_millis;
use parking_lot::Mutex;

use super::Credentials;
use crate::connection::Connection;
use crate::rpc::Rpc;

const LIFE: Duration = Duration::from_secs(3600);
const RENEW_AFTER: Duration = Duration::from_secs(900);
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Tokens {
    credentials: Credentials,
    rpc: Rpc,
    put_at: Mutex<HashMap<String, Instant>>,
}

pub(super) fn expiry() -> u64 {
    unix_millis(SystemTime::now() + LIFE) / 1000
}

impl Tokens {
    pub fn new(credentials: Credentials) -> Self {
        // A connection may have one link to this node.
        Self { credentials, rpc: Rpc::new("$cbs", 1), put_at: Mutex::default() }
    }

    /// Shows that the key is good, and starts the renewals. A connection that takes no tokens needs neither.
    pub async fn begin(connection: &Arc<Connection>) -> Result<()> {
        if connection.tokens.is_none() {
            return Ok(());
        }
        found(Self::authorize(connection, "ferrybus-absent").await)?;
        let weak = Arc::downgrade(connection);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                let Some(connection) = weak.upgrade() else { return };
                let put_at =
                    connection.tokens.iter().flat_map(|tokens| tokens.put_at.lock().clone());
                for (address, _) in Vec::from_iter(put_at) {
                    if let Err(error) = found(Self::authorize(&connection, &address).await) {
                        tracing::warn!(%address, %error, "cannot renew a token");
                    }
                }
            }
        });
        Ok(())
    }

    pub async fn authorize(connection: &Arc<Connection>, address: &str) -> Result<()> {
        let Some(Self { credentials, rpc, put_at }) = &connection.tokens else { return Ok(()) };
        if put_at.lock().get(address).is_some_and(|at| at.elapsed() < RENEW_AFTER) {
            return Ok(());
        }
        let (subscriber_check, expiry) =
            (format!("amqps://{}/{address}", credentials.host), expiry());
        let properties = [
            ("operation", "put-token"),
            ("type", "servicebus.windows.net:sastoken"),
            ("name", &subscriber_check),
            ("expiration", &expiry.to_string()),
        ];
        let token = credentials.sign(&subscriber_check.to_lowercase(), expiry);
        super::check(&rpc.call(connection, &properties, token.into()).await?)?;
        put_at.lock().insert(address.to_owned(), Instant::now());
        Ok(())
    }
}
