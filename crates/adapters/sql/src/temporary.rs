//! The queues of temporary subscriptions, and sweeping away those whose process has died.

use ferrybus_core::Result;
use ferrybus_database::Statement;

use crate::database::Database;

macro_rules! abandoned {
    ($now:literal) => {
        concat!(
            "SELECT topic, queue.group_name, instance.id FROM ferrybus_queues AS queue
             LEFT JOIN ferrybus_instances AS instance ON instance.group_name = queue.group_name
             WHERE substr(queue.group_name, 1, 1) = '_' AND (instance.id IS NULL OR expires_at < ",
            $now,
            ")"
        )
    };
}

/// No other group's name starts with `_`.
pub(crate) fn new_group() -> String {
    format!("_temporary-{:016x}", fastrand::u64(..))
}

pub(crate) fn is_temporary(group: &str) -> bool {
    group.starts_with('_')
}

/// A failure is no reason to fail the caller's own work, and the next sweep tries again.
pub(crate) async fn sweep(database: &dyn Database) {
    if let Err(error) = delete_abandoned(database).await {
        tracing::debug!(%error, "cannot delete the queues of dead broadcast consumers");
    }
}

async fn delete_abandoned(database: &dyn Database) -> Result<()> {
    let abandoned = database.dialect().pick(abandoned!("now()"), abandoned!("{now}"));
    for row in database.read(Statement::new(abandoned)).await? {
        database.delete_queue(&row.string(0)?, &row.string(1)?).await?;
        if let Some(instance) = row.optional_number(2)? {
            database.leave(instance).await?;
        }
    }
    Ok(())
}
