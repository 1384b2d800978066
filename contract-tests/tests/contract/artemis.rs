//! What only Artemis can get wrong.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use fe2o3_amqp::types::messaging::{ApplicationProperties, Body, Message as AmqpMessage, Modified};
use fe2o3_amqp::types::primitives::{SimpleValue, Value};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, HandlerError, Message};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::sleep;

crate::native_cases!(
    a_new_instance_gets_keys_that_an_older_one_had,
    a_message_outlasts_ten_deliveries,
    a_dead_letter_is_not_sent_into_a_deleted_queue,
    another_clients_text_message_is_delivered,
    every_bucket_and_a_message_with_none_reach_one_lane,
    a_half_made_group_takes_no_messages_and_is_completed,
    order_holds_when_a_busy_instance_loses_its_connection,
);

/// Sends as a plain AMQP client.
async fn send(
    t: &Fixture,
    address: &str,
    properties: ApplicationProperties,
    text: &str,
) -> Result<()> {
    let url = BrokerUrl::parse(&t.url(""))?.without_options()?.replace("amqp1:", "amqp:");
    let mut connection = Connection::open(t.namespace(), &*url).await?;
    let mut session = Session::begin(&mut connection).await?;
    let mut sender = Sender::attach(&mut session, "theirs", address).await?;
    let message = AmqpMessage::builder().application_properties(properties).value(text).build();
    ensure!(sender.send(message).await?.is_accepted());
    Ok(connection.close().await?)
}

async fn destroy_queue(t: &Fixture, name: &str) -> Result<()> {
    let order = ApplicationProperties::builder()
        .insert("_AMQ_ResourceName", "broker")
        .insert("_AMQ_OperationName", "destroyQueue");
    let arguments = format!(r#"["{}--{name}", true, false]"#, t.namespace());
    send(t, "activemq.management", order.build(), &arguments).await
}

async fn a_new_instance_gets_keys_that_an_older_one_had(t: Fixture) -> Result<()> {
    let (old, new) = (t.probe(), t.probe());
    let round = Vec::from_iter((0..20).map(|key| Message::new("x").with_key(format!("k{key}"))));
    let _old = t.group(&ORDERS, "workers").await?.on_raw(&ORDERS, old.accepting()).start().await?;
    t.publish(&ORDERS, &round).await?;
    old.count(20).await?;
    let _new = t.bus().consumer("workers").on_raw(&ORDERS, new.accepting()).start().await?;
    let has_work = async || t.publish(&ORDERS, &round).await.map(|()| new.seen().pop());
    t.eventually("work for the new instance", has_work).await.map(drop)
}

/// That is where Artemis takes it away by default.
async fn a_message_outlasts_ten_deliveries(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    t.publish(&JOBS, &[Message::new("kept")]).await?;
    let (url, queue) = (
        BrokerUrl::parse(&t.url(""))?.without_options()?.replace("amqp1:", "amqp:"),
        t.namespace(),
    );
    let mut connection = Connection::open(t.namespace(), &*url).await?;
    let mut session = Session::begin(&mut connection).await?;
    let address = format!("{queue}--jobs::{queue}--jobs--workers--main");
    let mut receiver = Receiver::attach(&mut session, "theirs", address).await?;
    let failed = Modified {
        delivery_failed: Some(true),
        undeliverable_here: None,
        message_annotations: None,
    };
    for _ in 0..15 {
        let delivery = t.within("a redelivery", receiver.recv::<Body<Value>>()).await??;
        receiver.modify(&delivery, failed.clone()).await?;
    }
    receiver.close().await?;
    connection.close().await?;
    let probe = t.probe();
    let _running = t.bus().consumer("workers").on_raw(&JOBS, probe.accepting()).start().await?;
    probe.text("kept").await.map(drop)
}

async fn a_dead_letter_is_not_sent_into_a_deleted_queue(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let refuse = probe.deciding(|_| Err(HandlerError::permanent("as planned")));
    let _running = t.group(&JOBS, "workers").await?.on_raw(&JOBS, refuse).start().await?;
    t.publish(&JOBS, &[Message::new("opens the link")]).await?;
    t.dead_letters(&JOBS, "workers", 1).await?;
    destroy_queue(&t, "jobs--workers--dead").await?;
    t.publish(&JOBS, &[Message::new("kept")]).await?;
    probe.text("kept").await?;
    let is_kept = async || {
        let letters = t.dead_letters(&JOBS, "workers", 1).await?;
        Ok(letters.into_iter().find(|letter| letter.message().body() == b"kept"))
    };
    t.eventually("the queue to be made again", is_kept).await.map(drop)
}

async fn another_clients_text_message_is_delivered(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&JOBS, "workers").await?.on_raw(&JOBS, probe.accepting()).start().await?;
    let properties =
        ApplicationProperties::builder().insert("cloudEvents_id", "theirs").insert("n", 7);
    send(&t, &format!("{}--jobs", t.namespace()), properties.build(), "text").await?;
    let message = probe.text("text").await?.message;
    ensure!(message == Message::new("text").with_id("theirs").with_header("n", "7"), "{message:?}");
    Ok(())
}

async fn every_bucket_and_a_message_with_none_reach_one_lane(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, "workers").await?);
    let edges = (0..=1024).step_by(64).flat_map(|edge| [edge - 1, edge]).map(SimpleValue::Int);
    let buckets = Vec::from_iter(edges.chain(["70".into(), SimpleValue::Null]));
    let address = format!("{}--orders", t.namespace());
    for bucket in &buckets {
        let properties = ApplicationProperties::builder().insert("ferrybus_bucket", bucket.clone());
        send(&t, &address, properties.build(), "x").await?;
    }
    send(&t, &address, ApplicationProperties::default(), "x").await?;
    let backlog = t.bus().counts("orders", "workers").await?.backlog;
    ensure!(backlog == Some(buckets.len() as u64 + 1), "{backlog:?} of {}", buckets.len() + 1);
    Ok(())
}

async fn a_half_made_group_takes_no_messages_and_is_completed(t: Fixture) -> Result<()> {
    let keyed = |key: u32| Message::new(key.to_string()).with_key(key.to_string());
    let (probe, messages) = (t.probe(), Vec::from_iter((0..200).map(keyed)));
    drop(t.group(&ORDERS, "workers").await?);
    destroy_queue(&t, "orders--workers--main").await?;
    ensure!(t.publish(&ORDERS, &messages[..1]).await.is_err(), "it was taken with no first lane");
    drop(t.group(&ORDERS, "workers").await?);
    destroy_queue(&t, "orders--workers--main-7").await?;
    let running =
        t.group(&ORDERS, "workers").await?.on_raw(&ORDERS, probe.accepting()).start().await?;
    t.publish(&ORDERS, &messages).await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages)
}

/// Relays one connection until `stop`. It then holds its data for a moment, and drops it.
async fn relay(listener: TcpListener, upstream: &str, stop: impl Future) -> Result<()> {
    let (mut client, _) = listener.accept().await?;
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    tokio::select! {
        copied = copy_bidirectional(&mut client, &mut server) => drop(copied?),
        _ = stop => sleep(Duration::from_millis(30)).await,
    }
    Ok(())
}

async fn order_holds_when_a_busy_instance_loses_its_connection(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, "workers").await?);
    let (url, probe, is_done) = (t.url(""), t.probe(), AtomicBool::new(false));
    let host = url.split(['@', '?', '/']).nth(3).unwrap_or_default();
    let publishing = async {
        let mut count = 0;
        while !is_done.load(Ordering::Relaxed) {
            let keyed = |key| Message::new(format!("{key}:{count}")).with_key(format!("{key}"));
            t.publish(&ORDERS, &Vec::from_iter((0..32).map(keyed))).await?;
            count += 1;
            sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(32 * count)
    };
    let start =
        async |bus: &Bus| bus.consumer("workers").on_raw(&ORDERS, probe.accepting()).start().await;
    let failing = async {
        for _ in 0..5 {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let through = url.replace(host, &listener.local_addr()?.to_string());
            let (cut, stop) = oneshot::channel();
            let instances = async {
                let bus = ferrybus::connect(&through).await?;
                let doomed = start(&bus).await?;
                // Long enough for its links to settle, and to catch up.
                sleep(Duration::from_secs(1)).await;
                let heir = start(t.bus()).await?;
                sleep(Duration::from_millis(150)).await;
                let _ = cut.send(());
                anyhow::Ok((doomed, heir))
            };
            let ((doomed, heir), ()) = tokio::try_join!(instances, relay(listener, host, stop))?;
            drop(doomed);
            sleep(Duration::from_millis(600)).await;
            heir.stop().await?;
        }
        is_done.store(true, Ordering::Relaxed);
        anyhow::Ok(())
    };
    let (count, ()) = tokio::try_join!(publishing, failing)?;
    let _last = start(t.bus()).await?;
    probe.distinct(count).await?;
    probe.check_key_order()
}
