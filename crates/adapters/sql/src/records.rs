//! A group's records, as rows.

use std::collections::BTreeMap;

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, async_trait};
use ferrybus_database::Statement;

use crate::client::Sql;

pub(crate) struct Records {
    pub sql: Sql,
    pub topic: String,
    pub group: String,
}

impl Records {
    async fn queue(&self) -> Result<i64> {
        Ok(self.sql.queue(&self.topic, &self.group).await?.id)
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let select =
            Statement::new("SELECT name, value FROM ferrybus_group_records WHERE queue = $1");
        let rows = self.sql.database.read(select.number(self.queue().await?)).await?;
        rows.iter().map(|row| Ok((row.string(0)?, row.string(1)?))).collect()
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        const SET: &str = "INSERT INTO ferrybus_group_records VALUES ($1, $2, $3)
            ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value";
        const REMOVE: &str = "DELETE FROM ferrybus_group_records WHERE queue = $1 AND name = $2";
        let queue = self.queue().await?;
        for (name, value) in changes {
            let on_record = |sql| Statement::new(sql).number(queue).text(&**name);
            let statement = match value {
                Some(value) => on_record(SET).text(&**value),
                None => on_record(REMOVE),
            };
            self.sql.database.write(statement).await?;
        }
        Ok(())
    }
}
