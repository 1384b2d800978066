//! The settings by which PostgreSQL frees the locks of a client that has frozen.

use std::time::Duration;

/// The server's own timeouts in milliseconds, where 0 is none. They are never raised.
#[derive(Default)]
pub(super) struct Timeouts {
    pub idle: i64,
    pub lock: i64,
    /// PostgreSQL has it from version 17 on.
    pub transaction: Option<i64>,
}

fn set(name: &str, limit: Duration, servers_own: i64) -> String {
    let most = if servers_own > 0 { servers_own } else { i32::MAX.into() };
    format!("SET LOCAL {name} = {}", limit.as_millis().clamp(1, most as u128))
}

impl Timeouts {
    /// SQL that ends the current transaction once its client has been silent for `limit`.
    pub fn on_silence(&self, limit: Duration) -> String {
        [
            set("idle_in_transaction_session_timeout", limit, self.idle),
            // A backend that cannot send its rows to a frozen client is not idle.
            set("tcp_user_timeout", limit, 0),
            // Otherwise the client's transactions that queue for one lock would each hold it in turn.
            set("lock_timeout", limit, self.lock),
        ]
        .join("; ")
    }

    /// As [`on_silence`](Self::on_silence), and where the server can, `limit` after its start.
    pub fn on_age(&self, limit: Duration) -> String {
        let whole = self.transaction.map(|own| set("transaction_timeout", limit, own));
        Vec::from_iter([self.on_silence(limit)].into_iter().chain(whole)).join("; ")
    }
}
