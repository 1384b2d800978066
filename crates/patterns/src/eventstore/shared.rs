//! What a store shares with its streams and read models.

use std::sync::Arc;

use ferrybus_database::{Connections, Database};
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::eventstore::projection::Model;

pub(crate) struct Shared<DB: Database> {
    pub connections: Connections<DB>,
    pub inline: RwLock<Vec<Arc<Model<DB>>>>,
    /// Changes when this process appends. The commit mostly follows at once.
    pub appended: watch::Sender<()>,
}

impl<DB: Database> Shared<DB> {
    /// By name, so that every writer takes their locks in the same order.
    pub fn inline_for(&self, aggregate: &str) -> Vec<Arc<Model<DB>>> {
        let all = self.inline.read();
        all.iter().filter(|model| model.reads(aggregate)).cloned().collect()
    }
}
