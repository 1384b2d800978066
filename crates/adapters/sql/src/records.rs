//! A group's records, as rows. Their table has a version of its own, so an instance of an earlier
//! release can still connect once it is there.

use std::collections::BTreeMap;

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, async_trait};

use crate::Sql;
use crate::database::missing_tables;
use crate::statement::{Statement, Value};

pub(crate) struct Records {
    pub sql: Sql,
    pub topic: String,
    pub group: String,
}

impl Records {
    async fn queue(&self) -> Result<i64> {
        let part =
            Statement::new("SELECT count(*), '' FROM ferrybus_schema WHERE part = 'records'");
        if self.sql.database.pairs(part).await?[0].0 == 0 {
            return Err(missing_tables());
        }
        Ok(self.sql.queue(&self.topic, &self.group).await?.id)
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let select =
            "SELECT queue, name || ' ' || value FROM ferrybus_group_records WHERE queue = ";
        let select = Statement::new(select).value(Value::Number(self.queue().await?));
        let rows = self.sql.database.pairs(select).await?;
        let records = rows.iter().filter_map(|(_, both)| both.split_once(' '));
        Ok(records.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let queue = self.queue().await?;
        for (name, value) in changes.clone() {
            let (queue, name) = (Value::Number(queue), Value::Text(name));
            let statement = match value {
                Some(value) => Statement::new("INSERT INTO ferrybus_group_records VALUES ")
                    .list([queue, name, Value::Text(value)])
                    .sql(" ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value"),
                None => Statement::new("DELETE FROM ferrybus_group_records WHERE (queue, name) = ")
                    .list([queue, name]),
            };
            self.sql.database.pairs(statement).await?;
        }
        Ok(())
    }
}
