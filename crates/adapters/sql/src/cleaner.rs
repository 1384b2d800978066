//! Frees the space of finished messages in the background, while a consumer runs.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrybus_core::ErrorKind;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::database::Database;
use crate::temporary;

const PERIOD: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(30);

/// The task stops when the last clone is dropped.
pub(crate) type Running = Arc<AbortOnDropHandle<()>>;

/// One task serves all the consumers of a bus.
#[derive(Default)]
pub(crate) struct Cleaner(Mutex<Weak<AbortOnDropHandle<()>>>);

impl Cleaner {
    pub fn start(&self, database: &Arc<dyn Database>) -> Running {
        let mut task = self.0.lock();
        task.upgrade().unwrap_or_else(|| {
            let running = Arc::new(AbortOnDropHandle::new(tokio::spawn(clean(database.clone()))));
            *task = Arc::downgrade(&running);
            running
        })
    }
}

async fn clean(database: Arc<dyn Database>) {
    loop {
        temporary::sweep(&*database).await;
        let began = Instant::now();
        let pause = match database.free_space().await {
            Ok(true) => Duration::ZERO,
            // A search that finds nothing must not take much of the database's time.
            Ok(false) => PERIOD.max(20 * began.elapsed()).min(AFTER_FAILURE),
            // The consumer reports an outage itself.
            Err(error) if error.is_temporary() || error.kind() == ErrorKind::Closed => PERIOD,
            Err(error) => {
                tracing::error!(%error, "cannot free the space of finished messages, so the database grows");
                AFTER_FAILURE
            }
        };
        sleep(pause).await;
    }
}
