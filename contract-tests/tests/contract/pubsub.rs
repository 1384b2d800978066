//! What only Pub/Sub can get wrong, checked with its own client and a scripted endpoint.

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, ErrorKind, Filter, HandlerError, Message, RunningConsumer};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use futures_util::future::join_all;
use google_cloud_auth::credentials::anonymous;
use google_cloud_pubsub::client::{SubscriptionAdmin, TopicAdmin};

use crate::scripted::{Answer, Asked, Scripted, ending};

crate::native_cases!(
    a_subscription_that_someone_else_made_can_be_consumed,
    subscriptions_never_expire_and_keep_messages_longest,
    a_deleted_dead_letter_subscription_is_made_again,
    a_message_waits_while_its_dead_letter_subscription_is_gone,
    a_key_resumes_after_a_failed_publish_and_nothing_overtakes,
    a_failed_acknowledgement_is_repeated,
);

const NOT_FOUND: u16 = 5;
const FAILED_PRECONDITION: u16 = 9;
const UNAVAILABLE: u16 = 14;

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

/// A protobuf field of fewer than 128 bytes.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len() as u8], bytes].concat()
}

/// An endpoint that refuses all administration, as the publisher and subscriber roles do.
async fn without_admin_rights(script: fn(&Asked, &[Asked]) -> Answer) -> Result<(Scripted, Bus)> {
    let endpoint = Scripted::start(move |asked, log| match asked {
        _ if asked.target.contains(" /v1/") => Answer::Http(
            403,
            r#"{"error":{"code":403,"status":"PERMISSION_DENIED","message":"no"}}"#.into(),
        ),
        _ if asked.mentions("--absent") => Answer::Grpc(NOT_FOUND, Vec::new()),
        _ => script(asked, log),
    })
    .await?;
    let url = format!("pubsub://p?provision=false&endpoint={}", endpoint.endpoint);
    Ok((endpoint, ferrybus::connect(&url).await?))
}

async fn a_key_resumes_after_a_failed_publish_and_nothing_overtakes(_: Fixture) -> Result<()> {
    let (endpoint, bus) = without_admin_rights(|asked, log| match asked {
        _ if asked.mentions("refused") => Answer::Grpc(FAILED_PRECONDITION, Vec::new()),
        _ if asked.mentions("flaky") && !log.iter().any(|it| it.mentions("flaky")) => {
            Answer::Grpc(UNAVAILABLE, Vec::new())
        }
        _ => Answer::Grpc(
            0,
            field(1, b"id").repeat(asked.body.windows(5).filter(|it| it == b"ce-id").count()),
        ),
    })
    .await?;
    let publish = |(key, text): (&'static str, &'static str)| {
        bus.publish_message(&ORDERS, Message::new(text).with_key(key))
    };
    let results =
        join_all([("a", "refused"), ("a", "doomed"), ("b", "flaky"), ("b", "behind")].map(publish))
            .await;
    ensure!(
        Vec::from_iter(results.iter().map(Result::is_ok)) == [false, false, true, true],
        "{results:?}"
    );
    publish(("a", "resumed")).await?;
    let requests = endpoint.asked("/Publish");
    let places = |text| Vec::from_iter((0..requests.len()).filter(|n| requests[*n].mentions(text)));
    ensure!(places("doomed").iter().all(|place| places("refused").contains(place)), "it overtook");
    ensure!(
        places("flaky").len() == 2 && places("behind").last() >= places("flaky").last(),
        "{requests:?}"
    );
    Ok(())
}

async fn a_failed_acknowledgement_is_repeated(t: Fixture) -> Result<()> {
    let (endpoint, bus) = without_admin_rights(|asked, log| {
        let is_first =
            ending(log, &asked.target).iter().all(|earlier| earlier.mentions("--absent"));
        match asked.target.rsplit('/').next() {
            Some("Pull") if is_first => Answer::Grpc(
                0,
                field(1, &[field(1, b"receipt"), field(2, &field(1, b"job"))].concat()),
            ),
            Some("Pull") => Answer::Grpc(UNAVAILABLE, Vec::new()),
            Some("Acknowledge") if is_first => Answer::Grpc(UNAVAILABLE, Vec::new()),
            _ => Answer::Grpc(0, Vec::new()),
        }
    })
    .await?;
    let probe = t.probe();
    bus.consumer("workers").on_raw(&ORDERS, probe.accepting()).run_until(probe.text("job")).await?;
    let acknowledged = endpoint.asked("/Acknowledge");
    ensure!(
        acknowledged.len() == 2 && acknowledged.iter().all(|it| it.mentions("receipt")),
        "{acknowledged:?}"
    );
    // The subscription's own deadline is unknown, so it was set on receipt.
    ensure!(
        endpoint
            .asked("/ModifyAckDeadline")
            .iter()
            .any(|it| it.body.windows(2).any(|part| part == [3 << 3, 20]))
    );
    Ok(())
}
