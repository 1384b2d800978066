//! What only Pub/Sub can get wrong, checked with its own client.

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, ErrorKind, Filter, HandlerError, Message, RunningConsumer};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use google_cloud_auth::credentials::anonymous;
use google_cloud_pubsub::client::{SubscriptionAdmin, TopicAdmin};

crate::native_cases!(
    a_subscription_that_someone_else_made_can_be_consumed,
    subscriptions_never_expire_and_keep_messages_longest,
    a_temporary_subscription_expires_as_soon_as_google_allows,
    a_deleted_dead_letter_subscription_is_made_again,
    a_message_waits_while_its_dead_letter_subscription_is_gone,
    held_pulls_leave_room_for_acknowledgements,
);

macro_rules! admin {
    ($client:ty, $t:expr) => {
        <$client>::builder()
            .with_endpoint(
                BrokerUrl::parse(&$t.url(""))?
                    .take::<String>("endpoint")?
                    .context("no endpoint")?,
            )
            .with_credentials(anonymous::Builder::new().build())
            .build()
            .await?
    };
}
pub(crate) use admin;

async fn a_subscription_that_someone_else_made_can_be_consumed(t: Fixture) -> Result<()> {
    let [topic, subscription] = ["topics", "subscriptions"]
        .map(|kind| format!("projects/ferrybus-test/{kind}/Their~{}", t.namespace()));
    admin!(TopicAdmin, t).create_topic().set_name(&topic).send().await?;
    let request = admin!(SubscriptionAdmin, t)
        .create_subscription()
        .set_name(&subscription)
        .set_topic(&topic);
    request.set_enable_message_ordering(true).send().await?;
    let aliases =
        format!("alias=orders:{topic}&alias=orders--workers--main:Their~{}", t.namespace());
    let (bus, probe) = (t.connect(&format!("provision=false&{aliases}")).await?, t.probe());
    let plan = bus.provision_plan(&ORDERS, "workers").await?;
    let roles = Vec::from_iter(plan.iter().filter_map(|it| it.name().rsplit("--").next()));
    ensure!(roles == ["dead", "dead", "records"], "{plan:?}");
    bus.provision(&ORDERS, "workers").await?;
    bus.publish_message(&ORDERS, Message::new("job").with_key("a")).await?;
    let handler = probe.deciding(|_| Err(HandlerError::permanent("no")));
    bus.consumer("workers").on_raw(&ORDERS, handler).run_until(probe.count(1)).await?;
    // A replay would reach the topic's other subscribers.
    let queue = bus.dead_letters("orders", "workers");
    let refusal = queue.replay(&Filter::all()).await.err().context("it was replayed")?;
    ensure!(refusal.kind() == ErrorKind::Config && queue.list().await?.len() == 1, "{refusal}");
    bus.delete_group(&ORDERS, "workers").await?;
    bus.delete_topic(&ORDERS).await?;
    // Their topic and their subscription are still there.
    admin!(TopicAdmin, t).get_topic().set_topic(&topic).send().await?;
    admin!(SubscriptionAdmin, t).get_subscription().set_subscription(subscription).send().await?;
    Ok(())
}

async fn subscriptions_never_expire_and_keep_messages_longest(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    for role in ["main", "retry", "dead"] {
        let name = format!(
            "projects/ferrybus-test/subscriptions/{}--jobs--workers--{role}",
            t.namespace()
        );
        let found =
            admin!(SubscriptionAdmin, t).get_subscription().set_subscription(name).send().await?;
        let days = found.message_retention_duration.map(|time| time.seconds() / 86_400);
        ensure!(
            days == Some(7) && found.expiration_policy.as_ref().is_some_and(|it| it.ttl.is_none()),
            "{found:?}"
        );
    }
    Ok(())
}

async fn a_temporary_subscription_expires_as_soon_as_google_allows(t: Fixture) -> Result<()> {
    t.adopt_topic(&JOBS);
    let consumer = t.bus().consumer("cache").broadcast().on_raw(&JOBS, t.probe().accepting());
    let running = consumer.start().await?;
    let topic = format!("projects/ferrybus-test/topics/{}--jobs", t.namespace());
    let listed = admin!(TopicAdmin, t).list_topic_subscriptions().set_topic(topic).send().await?;
    let [name] = &listed.subscriptions[..] else { anyhow::bail!("{listed:?}") };
    let found =
        admin!(SubscriptionAdmin, t).get_subscription().set_subscription(name).send().await?;
    let life = found.expiration_policy.and_then(|policy| policy.ttl).map(|time| time.seconds());
    ensure!(life == Some(86_400), "{life:?}");
    Ok(running.stop().await?)
}

/// Deletes the dead letters' subscription under a consumer, and has it refuse a message.
async fn refuse_without_a_subscription(t: &Fixture, bus: &Bus) -> Result<RunningConsumer> {
    drop(t.group(&JOBS, "workers").await?);
    let refuse = async |_, _| Err(HandlerError::permanent("no"));
    let running = bus.consumer("workers").on_raw(&JOBS, refuse).start().await?;
    let name =
        format!("projects/ferrybus-test/subscriptions/{}--jobs--workers--dead", t.namespace());
    admin!(SubscriptionAdmin, t).delete_subscription().set_subscription(name).send().await?;
    t.publish(&JOBS, &[Message::new("job")]).await.map(|()| running)
}

async fn a_deleted_dead_letter_subscription_is_made_again(t: Fixture) -> Result<()> {
    let _running = refuse_without_a_subscription(&t, t.bus()).await?;
    t.dead_letters(&JOBS, "workers", 1).await.map(drop)
}

async fn a_message_waits_while_its_dead_letter_subscription_is_gone(t: Fixture) -> Result<()> {
    let bus = t.connect("provision=false").await?;
    let _running = refuse_without_a_subscription(&t, &bus).await?;
    t.complaint(&bus, "dead letters").await?;
    t.bus().provision(&JOBS, "workers").await?;
    t.dead_letters(&JOBS, "workers", 1).await.map(drop)
}

/// The emulator allows 100 streams on a connection and holds an empty pull, as Google does.
async fn held_pulls_leave_room_for_acknowledgements(t: Fixture) -> Result<()> {
    let (probe, mut consumer) = (t.probe(), t.group(&ORDERS, "workers").await?);
    for topic in (0..20).map(|number| JOBS.with_name(format!("idle{number}"))) {
        t.adopt(&topic, "workers");
        consumer = consumer.on_raw(&topic, probe.accepting());
    }
    let _running = consumer.on_raw(&ORDERS, probe.accepting()).start().await?;
    for (count, text) in (1..).zip(["a", "b", "c"]) {
        t.publish(&ORDERS, &[Message::new(text).with_key("k")]).await?;
        probe.count(count).await?;
        t.bus().ping().await?;
    }
    ensure!(probe.texts() == ["a", "b", "c"]);
    Ok(())
}
