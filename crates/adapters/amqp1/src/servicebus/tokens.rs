//! Claims-based security: a connection puts a token for each entity that it uses, and keeps it fresh.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ferrybus_adapter_kit::found;
use ferrybus_core::Result;
use ferrybus_core::adapter::unix_millis;
use parking_lot::Mutex;

use super::Credentials;
use super::status::check;
use crate::rpc::Rpc;
use crate::transport::Transport;

const LIFE: Duration = Duration::from_secs(3600);
const RENEW_AFTER: Duration = Duration::from_secs(900);
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Tokens {
    transport: Arc<Transport>,
    credentials: Credentials,
    rpc: Rpc,
    put_at: Mutex<HashMap<String, Instant>>,
}

pub(super) fn expiry() -> u64 {
    unix_millis(SystemTime::now() + LIFE) / 1000
}

impl Tokens {
    /// Shows that the key is good, and starts the renewals, which end when the result is dropped.
    pub async fn begin(transport: Arc<Transport>, credentials: Credentials) -> Result<Arc<Self>> {
        // A connection may have one link to this node.
        let rpc = Rpc::new("$cbs", 1);
        let tokens = Arc::new(Self { transport, credentials, rpc, put_at: Mutex::default() });
        found(tokens.authorize("ferrybus-absent").await)?;
        let weak = Arc::downgrade(&tokens);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                let Some(tokens) = weak.upgrade() else { return };
                let addresses = Vec::from_iter(tokens.put_at.lock().keys().cloned());
                for address in addresses {
                    if let Err(error) = found(tokens.authorize(&address).await) {
                        tracing::warn!(%address, %error, "cannot renew a token");
                    }
                }
            }
        });
        Ok(tokens)
    }

    pub async fn authorize(&self, address: &str) -> Result<()> {
        let Self { transport, credentials, rpc, put_at } = self;
        if put_at.lock().get(address).is_some_and(|at| at.elapsed() < RENEW_AFTER) {
            return Ok(());
        }
        let (audience, expiry) = (format!("amqps://{}/{address}", credentials.host), expiry());
        let properties = [
            ("operation", "put-token"),
            ("type", "servicebus.windows.net:sastoken"),
            ("name", &audience),
            ("expiration", &expiry.to_string()),
        ];
        let token = credentials.sign(&audience.to_lowercase(), expiry);
        check(&rpc.call(transport, &properties, token.into()).await?)?;
        put_at.lock().insert(address.to_owned(), Instant::now());
        Ok(())
    }
}
