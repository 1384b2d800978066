//! A topic's DynamoDB table: its ordering, and each group's instances, leases and checkpoints.
//! `docs/formats.md` has the items.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::operation::delete_item::builders::DeleteItemFluentBuilder;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::AttributeValue::{self, Bool, N, S};
use aws_sdk_dynamodb::types::{
    AttributeDefinition, BillingMode, KeySchemaElement, KeyType, ReturnValue, ScalarAttributeType,
    TableStatus,
};
use ferrybus_adapter_kit::{Heartbeat, found, unless};
use ferrybus_aws::{failed, unbuilt};
use ferrybus_core::{ErrorKind, Result};

use crate::cursor::Checkpoint;

const GROUP: &str = "group_name";
const ITEM: &str = "item_name";
/// No group's name starts with `_`.
const TOPIC: &str = "_topic";
const MEMBER: &str = "instance-";

type Item = HashMap<String, AttributeValue>;

#[derive(Clone)]
pub(crate) struct Table {
    pub client: Client,
    pub name: String,
}

/// One group's part of a table.
#[derive(Clone)]
pub(crate) struct Leases {
    pub table: Table,
    pub group: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Claim {
    pub owner: Option<String>,
    /// The shard is closed, and its last record has finished.
    pub is_ended: bool,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Debug, Default)]
pub(crate) struct Roster {
    pub members: BTreeMap<String, Heartbeat>,
    pub claims: BTreeMap<String, Claim>,
}

pub(crate) fn text(item: &Item, name: &str) -> Option<String> {
    item.get(name)?.as_s().ok().cloned()
}

fn number(item: &Item, name: &str) -> u64 {
    item.get(name).and_then(|value| value.as_n().ok()?.parse().ok()).unwrap_or(0)
}

fn flag(item: &Item, name: &str) -> Option<bool> {
    item.get(name)?.as_bool().ok().copied()
}

fn checkpoint(item: &Item) -> Option<Checkpoint> {
    let (skip, runs) = (number(item, "skip_count"), text(item, "runs")?);
    Some(Checkpoint { anchor: text(item, "anchor")?, skip, runs })
}

fn key(group: &str, item: &str) -> Option<Item> {
    Some([(GROUP.into(), S(group.into())), (ITEM.into(), S(item.into()))].into())
}

/// Whether a conditional write took place.
fn held<T>(result: Result<T>) -> Result<bool> {
    Ok(unless(ErrorKind::Conflict, result)?.is_some())
}

impl Table {
    async fn status(&self) -> Result<Option<TableStatus>> {
        let answer = self.client.describe_table().table_name(&self.name).send().await;
        Ok(found(answer.map_err(failed))?.and_then(|answer| answer.table?.table_status))
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.status().await?.is_some())
    }

    /// Begins to create it, unless someone has.
    pub async fn create(&self) -> Result<()> {
        let mut request = self.client.create_table().table_name(&self.name);
        for (name, role) in [(GROUP, KeyType::Hash), (ITEM, KeyType::Range)] {
            let part = KeySchemaElement::builder().attribute_name(name).key_type(role);
            let kind = AttributeDefinition::builder().attribute_type(ScalarAttributeType::S);
            request = request
                .key_schema(part.build().map_err(unbuilt)?)
                .attribute_definitions(kind.attribute_name(name).build().map_err(unbuilt)?);
        }
        let created = request.billing_mode(BillingMode::PayPerRequest).send().await.map_err(failed);
        held(created).map(drop).map_err(|error| {
            error.context(format_args!("cannot create DynamoDB table `{}`", self.name))
        })
    }

    /// The runtime's deadline ends the wait.
    pub async fn until_usable(&self) -> Result<()> {
        loop {
            match self.status().await? {
                Some(TableStatus::Active | TableStatus::Updating) => return Ok(()),
                // An older one was still being deleted.
                None => self.create().await?,
                Some(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    pub async fn delete(&self) -> Result<()> {
        let deleted = self.client.delete_table().table_name(&self.name).send().await;
        found(deleted.map_err(failed)).map(drop)
    }

    /// `None` if the table or the fact is missing.
    pub async fn is_ordered(&self) -> Result<Option<bool>> {
        let request = self.client.get_item().table_name(&self.name).set_key(key(TOPIC, "order"));
        let answer = found(request.consistent_read(true).send().await.map_err(failed))?;
        Ok(answer.and_then(|answer| flag(&answer.item?, "is_ordered")))
    }

    /// Records the ordering, unless another is recorded.
    pub async fn fix_order(&self, is_ordered: bool) -> Result<bool> {
        let request = self
            .client
            .put_item()
            .table_name(&self.name)
            .set_item(key(TOPIC, "order"))
            .item("is_ordered", Bool(is_ordered))
            .condition_expression("attribute_not_exists(is_ordered) OR is_ordered = :ours")
            .expression_attribute_values(":ours", Bool(is_ordered));
        held(request.send().await.map_err(failed))
    }
}

impl Leases {
    pub fn update(&self, item: &str) -> UpdateItemFluentBuilder {
        self.table.client.update_item().table_name(&self.table.name).set_key(key(&self.group, item))
    }

    fn delete(&self, item: &str) -> DeleteItemFluentBuilder {
        self.table.client.delete_item().table_name(&self.table.name).set_key(key(&self.group, item))
    }

    /// Each item, with its name.
    pub async fn items(&self) -> Result<Vec<(String, Item)>> {
        let request = self
            .table
            .client
            .query()
            .table_name(&self.table.name)
            .consistent_read(true)
            .key_condition_expression("group_name = :group")
            .expression_attribute_values(":group", S(self.group.clone()));
        let items = request.into_paginator().items().send().try_collect().await.map_err(failed)?;
        Ok(items.into_iter().map(|item| (text(&item, ITEM).unwrap_or_default(), item)).collect())
    }

    pub async fn roster(&self) -> Result<Roster> {
        let mut roster = Roster::default();
        for (name, item) in self.items().await? {
            if let Some(member) = name.strip_prefix(MEMBER) {
                let lease = Duration::from_secs(number(&item, "lease_seconds"));
                roster.members.insert(
                    member.into(),
                    Heartbeat { count: number(&item, "beat"), timeout: lease },
                );
            } else {
                let is_ended = flag(&item, "is_ended") == Some(true);
                let (owner, checkpoint) = (text(&item, "held_by"), checkpoint(&item));
                roster.claims.insert(name, Claim { owner, is_ended, checkpoint });
            }
        }
        Ok(roster)
    }

    pub async fn enrol(&self, member: &str, lease: Duration) -> Result<()> {
        let request = self
            .update(&format!("{MEMBER}{member}"))
            .update_expression("SET beat = :zero, lease_seconds = :lease")
            .expression_attribute_values(":zero", N("0".into()))
            .expression_attribute_values(":lease", N(lease.as_secs().to_string()));
        request.send().await.map(drop).map_err(failed)
    }

    /// Returns `false` if the member has been expelled.
    pub async fn beat(&self, member: &str) -> Result<bool> {
        let request = self
            .update(&format!("{MEMBER}{member}"))
            .update_expression("ADD beat :one")
            .condition_expression("attribute_exists(beat)")
            .expression_attribute_values(":one", N("1".into()));
        held(request.send().await.map_err(failed))
    }

    /// Makes sure that a member is gone, unless its beat is no longer the one that was seen.
    pub async fn expel(&self, member: &str, seen: Option<u64>) -> Result<bool> {
        let request = self.delete(&format!("{MEMBER}{member}"));
        let request = match seen {
            Some(beat) => request
                .condition_expression("attribute_not_exists(beat) OR beat = :seen")
                .expression_attribute_values(":seen", N(beat.to_string())),
            None => request.condition_expression("attribute_not_exists(beat)"),
        };
        held(request.send().await.map_err(failed))
    }

    /// What it still holds becomes free.
    pub async fn leave(&self, member: &str) -> Result<()> {
        self.remove(&format!("{MEMBER}{member}")).await
    }

    pub async fn remove(&self, item: &str) -> Result<()> {
        self.delete(item).send().await.map(drop).map_err(failed)
    }

    /// Takes a shard that is free, or is held by a member that is `gone`. Returns where to go on, or
    /// `None` if someone else was first.
    pub async fn claim(
        &self,
        shard: &str,
        member: &str,
        token: &str,
        gone: Option<&str>,
    ) -> Result<Option<Option<Checkpoint>>> {
        let request = self
            .update(shard)
            .update_expression("SET held_by = :us, claim_id = :claim")
            .expression_attribute_values(":claim", S(token.into()))
            .condition_expression(
                "attribute_not_exists(is_ended) AND \
                 (attribute_not_exists(held_by) OR held_by = :us OR held_by = :gone)",
            )
            .expression_attribute_values(":us", S(member.into()))
            .expression_attribute_values(":gone", S(gone.unwrap_or(member).into()))
            .return_values(ReturnValue::AllNew);
        let answer = unless(ErrorKind::Conflict, request.send().await.map_err(failed))?;
        Ok(answer.map(|answer| answer.attributes.as_ref().and_then(checkpoint)))
    }

    /// Returns `false` if the shard is no longer held under this claim's token.
    pub async fn save(&self, shard: &str, token: &str, change: &Change) -> Result<bool> {
        let (mut request, mut set) = (self.update(shard), Vec::new());
        if let Some(Checkpoint { anchor, skip, runs }) = &change.checkpoint {
            set.push("anchor = :anchor, skip_count = :skip, runs = :runs");
            request = request
                .expression_attribute_values(":anchor", S(anchor.clone()))
                .expression_attribute_values(":skip", N(skip.to_string()))
                .expression_attribute_values(":runs", S(runs.clone()));
        }
        if change.ends {
            set.push("is_ended = :yes");
            request = request.expression_attribute_values(":yes", Bool(true));
        }
        let set = (!set.is_empty()).then(|| format!("SET {}", set.join(", ")));
        let remove = change.frees.then(|| "REMOVE held_by, claim_id".to_owned());
        let request = request
            .update_expression(Vec::from_iter(set.into_iter().chain(remove)).join(" "))
            .condition_expression("claim_id = :claim")
            .expression_attribute_values(":claim", S(token.into()));
        held(request.send().await.map_err(failed))
    }

    /// Moves a shard's checkpoint, and takes the shard from whoever holds it.
    pub async fn reset(&self, shard: &str, to: Checkpoint) -> Result<()> {
        let request = self
            .update(shard)
            .update_expression(
                "SET anchor = :anchor, skip_count = :skip, runs = :runs REMOVE held_by, claim_id, is_ended",
            )
            .expression_attribute_values(":anchor", S(to.anchor))
            .expression_attribute_values(":skip", N(to.skip.to_string()))
            .expression_attribute_values(":runs", S(to.runs));
        request.send().await.map(drop).map_err(failed)
    }

    /// Members go first, so that none writes a checkpoint afterwards.
    pub async fn clear(&self) -> Result<()> {
        let Some(Roster { members, claims }) = found(self.roster().await)? else { return Ok(()) };
        for member in members.keys() {
            self.leave(member).await?;
        }
        for shard in claims.keys() {
            self.remove(shard).await?;
        }
        Ok(())
    }
}

/// What the holder of a shard has to write.
pub(crate) struct Change {
    pub checkpoint: Option<Checkpoint>,
    pub frees: bool,
    pub ends: bool,
}
