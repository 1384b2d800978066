//! A group's records, as items in its topic's table.

use std::collections::BTreeMap;

use aws_sdk_dynamodb::types::AttributeValue::S;
use ferrybus_adapter_kit::found;
use ferrybus_aws::failed;
use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, async_trait};

use crate::table::{Leases, Table, text};

const VALUE: &str = "record_value";

/// They have a partition key of their own, since any other item of a group is taken for a shard.
pub(crate) struct Records(Leases);

impl Records {
    pub fn new(table: Table, group: &str) -> Self {
        Self(Leases { table, group: format!("_records/{group}") })
    }

    pub async fn clear(&self) -> Result<()> {
        let names = found(self.read().await)?.unwrap_or_default().into_keys();
        self.write(&names.map(|name| (name, None)).collect()).await
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let items = self.0.items().await?.into_iter();
        Ok(items.filter_map(|(name, item)| Some((name, text(&item, VALUE)?))).collect())
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        for (name, value) in changes {
            let Some(value) = value else {
                self.0.remove(name).await?;
                continue;
            };
            let request = self.0.update(name).update_expression(format!("SET {VALUE} = :value"));
            let request = request.expression_attribute_values(":value", S(value.clone()));
            request.send().await.map_err(failed)?;
        }
        Ok(())
    }
}
