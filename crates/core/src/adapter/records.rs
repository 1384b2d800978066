use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;

use crate::Result;

/// What the names of the records about crashes start with.
pub const CRASH_RECORD_PREFIX: &str = "crash-";
/// How long after its last write such a record is of use.
pub const CRASH_RECORD_LIFE: Duration = Duration::from_secs(24 * 3600);

/// A few small, durable facts that a group's instances share about one topic, such as the event
/// types that they handle. Provisioning makes their place, and deleting the group deletes them.
///
/// A name or a value has 1 to 48 lower-case letters, digits and `-`. Names that start with `type-`
/// or `crash-` are the runtime's, as is `paused`, and those with `scan-` the kit's. An adapter may use others. A missing
/// place returns `NotFound`, and a missing right returns `Denied`. Both methods are cancel-safe, and may overlap.
///
/// The few `crash-` names are rewritten at each start, and many times a second after a crash. So a
/// read must not slow down as writes add up. They may be dropped after [`CRASH_RECORD_LIFE`].
#[async_trait]
pub trait GroupRecords: Send + Sync {
    /// Reads them all. It sees every write that had returned before the call.
    async fn read(&self) -> Result<BTreeMap<String, String>>;

    /// Sets one or more names, or removes those that have no value. It need not be atomic, and a write
    /// that overlaps it may undo it, so the runtime reads back what it relies on.
    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()>;
}
