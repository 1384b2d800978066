//! The entities behind a topic and its groups.

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::{Counts, Provision, Resource, errors};
use ferrybus_core::{Error, ErrorKind, Order, Result, Topic};

use crate::admin::{DEAD, Entity, Facts};
use crate::client::Amqp1;

pub(crate) struct Entities {
    pub main: Entity,
    /// For an unordered topic, where nothing can be sent to `main` alone.
    pub retries: Option<Entity>,
    pub dead: Entity,
}

impl Entities {
    /// The main one is last, so a group that gets messages has the rest.
    pub fn all(self) -> impl Iterator<Item = Entity> {
        [Some(self.dead), self.retries, Some(self.main)].into_iter().flatten()
    }
}

impl Amqp1 {
    /// The group works without it.
    pub(crate) fn records_queue(&self, topic: &str, group: &str) -> Entity {
        Entity::Queue(self.names.of_group(topic, group, "records"))
    }

    pub(crate) fn entities(&self, topic: &Topic, group: &str) -> Entities {
        let queue = |role| Entity::Queue(self.names.of_group(topic.name(), group, role));
        let has_retries = !topic.is_ordered() && !self.admin.reaches_subscriptions();
        Entities {
            main: Entity::Subscription { topic: topic.name().to_owned(), group: group.to_owned() },
            retries: has_retries.then(|| queue("retry")),
            dead: queue(DEAD),
        }
    }
}

fn check_order(topic: &Topic, facts: &Facts) -> Result<()> {
    match facts.is_ordered {
        Some(is_ordered) if is_ordered != topic.is_ordered() => Err(errors::order_mismatch(topic)),
        _ => Ok(()),
    }
}

pub(crate) async fn provision_topic(amqp: &Amqp1, topic: &Topic, mode: Provision) -> Result<()> {
    let entity = Entity::Topic(topic.name().to_owned());
    // Without the right to ask, attaching a link shows whether it exists.
    match permitted(amqp.admin.describe(&entity).await)? {
        None => Ok(()),
        Some(Some(facts)) => check_order(topic, &facts),
        Some(None) if mode != Provision::Create => Err(errors::missing_topic(topic.name())),
        Some(None) => {
            amqp.admin.create(&entity, topic.is_ordered()).await?;
            // Another process may have been first.
            check_order(topic, &amqp.admin.describe(&entity).await?.unwrap_or_default())
        }
    }
}

pub(crate) async fn provision_group(
    amqp: &Amqp1,
    topic: &Topic,
    group: &str,
    mode: Provision,
) -> Result<()> {
    let records = amqp.records_queue(topic.name(), group);
    if mode == Provision::Create
        && matches!(permitted(amqp.admin.describe(&records).await)?, Some(None))
    {
        permitted(amqp.admin.create(&records, false).await)?;
    }
    for entity in amqp.entities(topic, group).all() {
        let (resource, is_main) =
            (amqp.admin.resource(&entity), matches!(entity, Entity::Subscription { .. }));
        match permitted(amqp.admin.describe(&entity).await)? {
            None => return Ok(()),
            Some(Some(Facts { lock: Some(lock), .. }))
                if lock < amqp.settings.visibility_timeout =>
            {
                let text =
                    format!("{resource} locks a message for {lock:?}; set `lease` to that or less");
                return Err(Error::new(ErrorKind::Config, text));
            }
            Some(Some(facts)) if is_main => check_order(topic, &facts)?,
            Some(Some(_)) => {}
            Some(None) if mode != Provision::Create => {
                return Err(errors::missing_resource(topic.name(), group, &resource));
            }
            Some(None) => amqp.admin.create(&entity, is_main && topic.is_ordered()).await?,
        }
    }
    Ok(())
}

pub(crate) async fn missing(amqp: &Amqp1, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
    let mut missing = Vec::new();
    if found(provision_topic(amqp, topic, Provision::Verify).await)?.is_none() {
        missing.push(amqp.admin.resource(&Entity::Topic(topic.name().to_owned())));
    }
    for entity in amqp.entities(topic, group).all().chain([amqp.records_queue(topic.name(), group)])
    {
        if amqp.admin.describe(&entity).await?.is_none() {
            missing.push(amqp.admin.resource(&entity));
        }
    }
    Ok(missing)
}

/// The topic, with the ordering of the group's subscription.
pub(crate) async fn as_created(amqp: &Amqp1, topic: &str, group: &str) -> Result<Topic> {
    let main = Entity::Subscription { topic: topic.to_owned(), group: group.to_owned() };
    let facts =
        amqp.admin.describe(&main).await?.ok_or_else(|| errors::missing_group(topic, group))?;
    let is_ordered = match facts.is_ordered {
        Some(is_ordered) => Some(is_ordered),
        None => amqp
            .admin
            .describe(&Entity::Topic(topic.to_owned()))
            .await?
            .and_then(|it| it.is_ordered),
    };
    // If nothing says, a replay keeps its key's order, which does no harm.
    Ok(Topic::new(topic, if is_ordered == Some(false) { Order::None } else { Order::PerKey }))
}

pub(crate) async fn counts(amqp: &Amqp1, topic: &str, group: &str) -> Result<Counts> {
    let Entities { main, retries, dead, .. } =
        amqp.entities(&as_created(amqp, topic, group).await?, group);
    let count = async |entity: Option<Entity>| match entity {
        Some(entity) => Ok(amqp.admin.describe(&entity).await?.map_or(0, |facts| facts.messages)),
        None => Result::Ok(0),
    };
    Ok(Counts::new(count(Some(main)).await? + count(retries).await?, count(Some(dead)).await?))
}
