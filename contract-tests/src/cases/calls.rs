//! Rules that show only when the adapter is called directly, with no runtime around it.

use ferrybus::adapter::{
    Adapter, Delivery, Demand, Monitor, Narrowing, Resolution, Subscribe, Subscription,
};
use tokio::time::timeout;

use super::prelude::*;
use crate::child::{Child, Reports, Script};
use crate::fixture::dead_letter;

cases!("calls":
    calls_that_are_dropped_leave_the_adapter_usable,
    a_subscription_that_is_dropped_gives_its_messages_back,
    a_delivery_that_a_dead_instance_held_is_marked_if_the_adapter_says_so => Patient,
    two_scans_never_both_resolve_one_dead_letter,
    a_broker_has_one_name_for_each_namespace,
);

async fn receive_one(
    t: &Fixture,
    adapter: &dyn Adapter,
    topic: &Topic,
) -> Result<(Box<dyn Subscription>, Delivery)> {
    let request = Subscribe::new(GROUP.to_owned(), vec![topic.clone()], 10, Monitor::new(drop));
    let subscription = adapter.subscribe(request).await?;
    let renewing = async {
        while let Some(lease) = adapter.capabilities().lease {
            sleep(lease / 4).await;
            drop(subscription.extend(&[]).await);
        }
        std::future::pending().await
    };
    let receiving = async {
        loop {
            if let Some(delivery) = subscription.receive(Demand::new(1, 1 << 20)).await?.pop() {
                return anyhow::Ok(delivery);
            }
        }
    };
    let delivery = tokio::select! {
        delivery = t.within("a delivery", receiving) => delivery??,
        never = renewing => never,
    };
    Ok((subscription, delivery))
}

/// Each call is dropped at its first wait, and then at later and later ones.
async fn calls_that_are_dropped_leave_the_adapter_usable(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&JOBS, GROUP).await?, t.probe());
    let adapter = t.adapter().await?;
    let (sender, dropped) = (adapter.sender(&JOBS).await?, [Message::new("dropped")]);
    sender.send(&dropped).await.remove(0)?;
    let (topic, mode) = (JOBS, adapter.provision());
    for polls in 1..=6 {
        let mut calls = std::pin::pin!(async {
            tokio::join!(
                sender.send(&dropped),
                adapter.ping(),
                adapter.provision_group(&topic, GROUP, mode)
            )
        });
        for _ in 0..polls {
            if futures_util::FutureExt::now_or_never(&mut calls).is_some() {
                break;
            }
            sleep(millis(1)).await;
        }
    }
    t.within("a ping", adapter.ping()).await??;
    t.within("a send", sender.send(&[Message::new("whole")])).await?.remove(0)?;
    let _running = consumer.on_raw(&JOBS, probe.accepting()).start().await?;
    probe.text("whole").await.map(drop)
}

async fn a_subscription_that_is_dropped_gives_its_messages_back(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&ORDERS, GROUP).await?, t.probe());
    t.publish(&ORDERS, &[keyed("a", "held")]).await?;
    let adapter = t.adapter().await?;
    drop(receive_one(&t, &*adapter, &ORDERS).await?);
    let _running = consumer.on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.text("held").await.map(drop)
}

async fn a_delivery_that_a_dead_instance_held_is_marked_if_the_adapter_says_so(
    t: Fixture,
) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &[Message::new("held")]).await?;
    let (reports, script) =
        (Reports::new(&t), Script { hangs: Some("held".to_owned()), ..Script::default() });
    let child = Child::start(&t, &t.target.hasty_options, script, &reports).await?;
    reports.started.text("held").await?;
    child.kill().await?;
    let adapter = t.adapter().await?;
    let (subscription, delivery) = receive_one(&t, &*adapter, &JOBS).await?;
    subscription.close().await;
    ensure!(
        delivery.redeliveries > 0 || !adapter.capabilities().counts_deliveries,
        "it came as a first delivery"
    );
    Ok(())
}

/// The second scan may show nothing, or wait for the first. If it shows the dead letter, it must lose.
async fn two_scans_never_both_resolve_one_dead_letter(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    t.put(&JOBS, &[dead_letter(&JOBS, Message::new("once"))]).await?;
    let adapters = [t.adapter().await?, t.adapter().await?];
    let read = async |adapter: &Arc<dyn Adapter>| {
        let mut scan =
            adapter.dead_letters(JOBS.name(), GROUP).await?.scan(&Narrowing::default()).await?;
        scan.next_page(10).await.map(|page| (scan, page))
    };
    let (mut first, page) = read(&adapters[0]).await?;
    ensure_eq!(page.len(), 1);
    let second = timeout(millis(3000), read(&adapters[1])).await;
    first.resolve(&page, Resolution::Replay).await.remove(0)?;
    first.close().await;
    if let Ok(Ok((mut second, page))) = second {
        let results = if page.is_empty() {
            Vec::new()
        } else {
            second.resolve(&page, Resolution::Replay).await
        };
        second.close().await;
        ensure!(
            results.into_iter().all(|it| kind_of(it) == Some(ErrorKind::Conflict)),
            "both scans replayed it"
        );
    }
    Ok(())
}

async fn a_broker_has_one_name_for_each_namespace(t: Fixture) -> Result<()> {
    let neighbour = Fixture::new(t.target.clone()).await?;
    let adapters = [
        t.adapter().await?,
        t.open(&t.url("provision=false")).await?.0,
        neighbour.adapter().await?,
    ];
    let [ours, again, theirs] = adapters.each_ref().map(|adapter| adapter.broker_name());
    ensure!(
        ours.is_some(),
        Needs("Adapter::broker_name", "the adapter has no name for its broker")
    );
    ensure!(ours == again && ours != theirs, "the names are {ours:?}, {again:?} and {theirs:?}");
    Ok(())
}
