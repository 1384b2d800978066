//! Typed handlers, batches, middleware, and what carries from one message to the next.

use std::collections::HashSet;

use ferrybus::middleware::{Next, Request};
use ferrybus::{Batch, BatchResult, Bus, IntegrationEvent, Unhandled};
use serde::{Deserialize, Serialize};
use tower::ServiceExt;

use super::prelude::*;

cases!("handlers":
    one_consumer_serves_several_topics_and_types,
    unhandled_types_are_skipped_by_default,
    unhandled_types_can_be_dead_lettered,
    a_raw_handler_takes_what_typed_ones_leave,
    each_version_goes_to_its_own_handler,
    a_batch_is_handed_over_when_full,
    a_partial_batch_is_handed_over_in_time,
    each_message_of_a_batch_has_its_own_result,
    batches_keep_order_per_key,
    ids_and_trace_context_carry_to_what_a_handler_publishes,
    middleware_wraps_handlers_and_can_refuse,
);

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", topic = ORDERS, key = id)]
pub(super) struct Placed {
    pub id: u32,
}

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", version = 2, topic = ORDERS, key = number)]
struct PlacedV2 {
    number: u32,
}

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.cancelled", topic = ORDERS, key = id)]
struct Cancelled {
    id: u32,
}

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "job.queued", topic = JOBS)]
struct Queued(u32);

pub(super) async fn note<E>(_: E, cx: Context<Probe>) -> HandlerResult {
    cx.state().note(&cx);
    Ok(())
}

fn types(seen: &[Sighting]) -> Vec<&str> {
    seen.iter().filter_map(|sighting| sighting.message.event_type()).collect()
}

async fn one_consumer_serves_several_topics_and_types(t: Fixture) -> Result<()> {
    let probe = t.probe();
    t.adopt(&JOBS, GROUP);
    let consumer = t.group(&ORDERS, GROUP).await?.state(probe.clone());
    let _running =
        consumer.on(note::<Placed>).on(note::<Cancelled>).on(note::<Queued>).start().await?;
    t.bus.publish(&Placed { id: 1 }).await?;
    t.bus.publish(&Cancelled { id: 1 }).await?;
    probe.count(2).await?;
    t.bus.publish(&Queued(7)).await?;
    ensure_eq!(types(&probe.count(3).await?), ["order.placed", "order.cancelled", "job.queued"]);
    Ok(())
}

/// Returns the kinds of dead letter that an event with no handler leaves.
async fn with_unhandled(t: &Fixture, consumer: ferrybus::Consumer) -> Result<Vec<FailureKind>> {
    let probe = t.probe();
    let running = consumer.state(probe.clone()).on(note::<Placed>).start().await?;
    t.bus.publish(&Cancelled { id: 1 }).await?;
    t.bus.publish(&Placed { id: 1 }).await?;
    ensure_eq!(types(&probe.count(1).await?), ["order.placed"]);
    t.finish(running).await?;
    Ok(t.dead_letters(&ORDERS, GROUP, 0)
        .await?
        .iter()
        .map(|letter| letter.failure().kind())
        .collect())
}

async fn unhandled_types_are_skipped_by_default(t: Fixture) -> Result<()> {
    let has_records = t.adapter().await?.records(ORDERS.name(), GROUP).is_some();
    ensure!(has_records, NO_RECORDS);
    ensure_eq!(with_unhandled(&t, t.group(&ORDERS, GROUP).await?).await?.len(), 0);
    Ok(())
}

async fn unhandled_types_can_be_dead_lettered(t: Fixture) -> Result<()> {
    let consumer = t.group(&ORDERS, GROUP).await?.unhandled(Unhandled::DeadLetter);
    ensure_eq!(with_unhandled(&t, consumer).await?, [FailureKind::Unhandled]);
    Ok(())
}

async fn a_raw_handler_takes_what_typed_ones_leave(t: Fixture) -> Result<()> {
    let (typed, raw) = (t.probe(), t.probe());
    let consumer = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, raw.accepting());
    let _running = consumer.state(typed.clone()).on(note::<Placed>).start().await?;
    t.bus.publish(&Placed { id: 1 }).await?;
    t.bus.publish(&Cancelled { id: 1 }).await?;
    ensure_eq!(types(&raw.count(1).await?), ["order.cancelled"]);
    ensure_eq!(types(&typed.seen()), ["order.placed"]);
    Ok(())
}

async fn each_version_goes_to_its_own_handler(t: Fixture) -> Result<()> {
    let (old, new) = (t.probe(), t.probe());
    let consumer = t.group(&ORDERS, GROUP).await?.state(old.clone()).on(note::<Placed>);
    let _running = consumer.state(new.clone()).on(note::<PlacedV2>).start().await?;
    t.bus.publish(&Placed { id: 1 }).await?;
    t.bus.publish(&PlacedV2 { number: 1 }).await?;
    t.publish(
        &ORDERS,
        &[keyed("1", "{}").with_type("order.placed").with_header("ce_dataversion", "3")],
    )
    .await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 1).await?;
    ensure!(letters[0].failure().reason().contains("version 3"), "{letters:?}");
    ensure_eq!([old.texts(), new.texts()], [[r#"{"id":1}"#], [r#"{"number":1}"#]]);
    Ok(())
}

/// Notes each batch's size.
async fn measure<E>(batch: Batch<E, Probe>) -> BatchResult {
    batch.state().push(Sighting::new(&Message::new(batch.events().len().to_string()), 1));
    batch.all_ok()
}

async fn a_batch_is_handed_over_when_full(t: Fixture) -> Result<()> {
    let sizes = t.probe();
    let _running = t
        .group(&JOBS, GROUP)
        .await?
        .state(sizes.clone())
        .on_raw_batch(&JOBS, 25, NEVER, measure)
        .start()
        .await?;
    t.publish(&JOBS, &numbered(75, 1)).await?;
    sizes.count(3).await?;
    ensure_eq!(sizes.texts(), ["25"; 3]);
    Ok(())
}

async fn a_partial_batch_is_handed_over_in_time(t: Fixture) -> Result<()> {
    let sizes = t.probe();
    let _running = t
        .group(&JOBS, GROUP)
        .await?
        .state(sizes.clone())
        .on_batch(100, millis(300), measure::<Queued>)
        .start()
        .await?;
    let start = Instant::now();
    t.bus.publish(&Queued(1)).await?;
    ensure!(sizes.text("1").await?.at >= start + millis(300), "it did not wait for company");
    Ok(())
}

async fn each_message_of_a_batch_has_its_own_result(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = async |batch: Batch<Queued, Probe>| {
        let judge = |(job, cx): (&Queued, &Context<Probe>)| {
            cx.state().note(cx);
            if job.0 == 3 {
                Err(HandlerError::permanent("three"))
            } else {
                fail_if(job.0 == 2 && cx.attempt() == 1)
            }
        };
        Ok(batch.iter().map(judge).collect())
    };
    let consumer = t.group(&JOBS, GROUP).await?;
    t.publish(
        &JOBS,
        &["1", "not json", "2", "3"].map(|text| Message::new(text).with_type(Queued::NAME)),
    )
    .await?;
    let running = consumer.state(probe.clone()).on_batch(4, millis(300), handler).start().await?;
    probe.count(4).await?;
    t.finish(running).await?;
    let mut calls: Vec<_> = probe
        .seen()
        .into_iter()
        .map(|sighting| format!("{}#{}", sighting.text, sighting.attempt))
        .collect();
    calls.sort();
    ensure_eq!(calls, ["1#1", "2#1", "2#2", "3#1"]);
    let letters = t.dead_letters(&JOBS, GROUP, 2).await?;
    let buried: HashSet<_> =
        letters.iter().map(|letter| (letter.message().body(), letter.failure().kind())).collect();
    ensure_eq!(
        buried,
        HashSet::from([
            (&b"3"[..], FailureKind::Permanent),
            (b"not json", FailureKind::Undecodable)
        ])
    );
    Ok(())
}

async fn batches_keep_order_per_key(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = async |batch: Batch<Message, Probe>| {
        let judge = |(message, cx): (&Message, &Context<Probe>)| {
            fail_if(message.body().ends_with(b":3") && cx.attempt() == 1)
                .map(|()| cx.state().note(cx))
        };
        Ok(batch.iter().map(judge).collect())
    };
    let consumer = t.group(&ORDERS, GROUP).await?.state(probe.clone());
    let _running = consumer.on_raw_batch(&ORDERS, 16, millis(5), handler).start().await?;
    t.publish(&ORDERS, &numbered(10, 10)).await?;
    probe.distinct(100).await?;
    probe.check_key_order()
}

async fn ids_and_trace_context_carry_to_what_a_handler_publishes(t: Fixture) -> Result<()> {
    const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let probe = t.probe();
    // One step publishes through its context, and the other through a bus of its own.
    let first =
        async |order: Placed, cx: Context<Bus>| Ok(cx.publish(&Cancelled { id: order.id }).await?);
    let second = async |_: Cancelled, cx: Context<Bus>| {
        let effect =
            Message::new("effect").with_header("parent", cx.message().id().unwrap_or_default());
        Ok(cx.state().publish_message(&JOBS, effect).await?)
    };
    let _sink = t.group(&JOBS, "sink").await?.on_raw(&JOBS, probe.accepting()).start().await?;
    let _steps =
        t.group(&ORDERS, GROUP).await?.state(t.bus.clone()).on(first).on(second).start().await?;
    t.publish(
        &ORDERS,
        &[Message::from_event(&Placed { id: 1 })?
            .with_id("root")
            .with_header("traceparent", TRACE)],
    )
    .await?;
    let effect = probe.text("effect").await?.message;
    ensure_eq!((effect.correlation_id(), effect.traceparent()), (Some("root"), Some(TRACE)));
    ensure_eq!(effect.causation_id(), effect.headers().get_str("parent"));
    Ok(())
}

async fn middleware_wraps_handlers_and_can_refuse(t: Fixture) -> Result<()> {
    let (outer, handled) = (t.probe(), t.probe());
    let noting = outer.clone();
    let note_all = tower::util::MapRequestLayer::new(move |request: Request| {
        request.messages().iter().for_each(|incoming| {
            noting.push(Sighting::new(incoming.message(), incoming.attempt()))
        });
        request
    });
    let guard = tower::layer::layer_fn(|next: Next| {
        tower::service_fn(move |request: Request| {
            let next = next.clone();
            async move {
                if request.messages()[0].message().body() == b"forbidden" {
                    return Err(HandlerError::permanent("by the guard").into_boxed());
                }
                next.oneshot(request).await
            }
        })
    });
    let consumer = t.group(&ORDERS, GROUP).await?.layer(note_all).layer(guard);
    let _running = consumer.on_raw(&ORDERS, handled.deciding(refuse)).start().await?;
    t.publish(&ORDERS, &[keyed("a", "forbidden"), keyed("a", "allowed")]).await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 2).await?;
    let failures: HashSet<_> = letters
        .iter()
        .map(|letter| (letter.failure().reason(), letter.failure().attempts()))
        .collect();
    ensure_eq!(failures, HashSet::from([("by the guard", 1), ("refused", 1)]));
    ensure_eq!(
        (outer.texts().join(" "), handled.texts().join(" ")),
        ("forbidden allowed".to_owned(), "allowed".to_owned())
    );
    Ok(())
}
