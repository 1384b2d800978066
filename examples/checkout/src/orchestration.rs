//! The checkout as a saga: one definition says what comes next, and the services only answer.

use std::time::{Duration, SystemTime};

use ferrybus::outbox::OutboxExt;
use ferrybus::saga::{Command, Participant, Reply, Saga, SagaBuilder, Step, Wait};
use ferrybus::sqlx::Any;
use ferrybus::{Consumer, HandlerError, HandlerResult};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::commands::{Cancel, Charge, Confirm, Release, Reserve, Ship};
use crate::events::{Cancellation, Item, OrderPlaced, OrderSubmitted, ParcelDelivered};
use crate::ledger::Tx;
use crate::services;
use crate::shop::{Context, Shop};

/// What the saga knows of one order.
#[derive(Serialize, Deserialize)]
pub struct Checkout {
    order_id: String,
    items: Vec<Item>,
    total: Decimal,
    refusal: Option<Cancellation>,
    /// How long the customer may withdraw before the payment. Version 1 did not store it.
    #[serde(default)]
    cooling_off: Duration,
}

const DAY: Duration = Duration::from_secs(24 * 3600);

fn id(checkout: &Checkout) -> String {
    checkout.order_id.clone()
}

fn reserving(version: u32) -> SagaBuilder<Checkout> {
    let reserve =
        Step::new("reserve stock", |it| Reserve { order_id: id(it), items: it.items.clone() })
            .on_refused(|it, ()| it.refusal = Some(Cancellation::OutOfStock))
            .compensate(|it| Release { order_id: id(it) });
    Saga::builder("checkout", version)
        .timeout(DAY)
        .step(reserve)
        .on_cancelled(|it| it.refusal = Some(Cancellation::Withdrawn))
        .if_aborted(|it| Cancel {
            order_id: id(it),
            reason: it.refusal.unwrap_or(Cancellation::TimedOut),
        })
}

fn paying_and_shipping(so_far: SagaBuilder<Checkout>) -> SagaBuilder<Checkout> {
    let charge = Step::new("take payment", |it| Charge { order_id: id(it), total: it.total })
        .on_refused(|it, ()| it.refusal = Some(Cancellation::PaymentDeclined));
    so_far
        .pivot(charge)
        .then(Step::new("confirm order", |it| Confirm { order_id: id(it) }))
        .then(Step::new("ship parcel", |it| Ship { order_id: id(it) }))
}

pub fn saga() -> ferrybus::Result<Saga<Checkout>> {
    let cool_off = Wait::for_duration("cool off", |it: &Checkout| it.cooling_off);
    let delivery =
        Wait::for_event("await delivery", id, |it: &ParcelDelivered| it.order_id.clone());
    let reserved = reserving(2).when(
        "time to think?",
        |it| !it.cooling_off.is_zero(),
        |arm| arm.wait(cool_off),
    );
    paying_and_shipping(reserved).wait(delivery.timeout(14 * DAY).or_park()).build()
}

/// The orders that began in version 1 end in it.
pub fn first_saga() -> ferrybus::Result<Saga<Checkout>> {
    paying_and_shipping(reserving(1)).build()
}

pub fn consumers(shop: &Shop, participant: &Participant<Any>) -> [Consumer<Shop>; 4] {
    [
        shop.service("order")
            .on(shop.inbox.handler(place))
            .on(participant.handler(confirm))
            .on(participant.handler(cancel)),
        shop.service("inventory").on(participant.handler(reserve)).on(participant.handler(release)),
        shop.service("payment").on(participant.handler(charge)),
        shop.service("shipping").on(participant.handler(ship)),
    ]
}

async fn place(order: OrderSubmitted, tx: &mut Tx, cx: Context) -> HandlerResult {
    let OrderPlaced { order_id, items, total } = services::place(order, tx, &cx).await?;
    let shop = cx.state();
    let checkout =
        Checkout { order_id, items, total, refusal: None, cooling_off: shop.cooling_off };
    shop.checkouts.start(tx, &shop.ledger.local_id(cx.message()), &checkout).await?;
    Ok(())
}

type Answer<C> = Result<Reply<C>, HandlerError>;

fn done_if<C: Command<Done = (), Refusal = ()>>(is_done: bool) -> Reply<C> {
    if is_done { Reply::Done(()) } else { Reply::Refused(()) }
}

async fn reserve(command: Reserve, tx: &mut Tx, cx: Context) -> Answer<Reserve> {
    services::reserve(&command.items, tx, &cx).await.map(done_if)
}

async fn release(_: Release, tx: &mut Tx, cx: Context) -> Answer<Release> {
    services::release(tx, &cx).await.map(Reply::Done)
}

async fn charge(command: Charge, tx: &mut Tx, cx: Context) -> Answer<Charge> {
    services::charge(&command.order_id, command.total, tx, &cx).await.map(done_if)
}

async fn confirm(command: Confirm, tx: &mut Tx, cx: Context) -> Answer<Confirm> {
    services::confirm(command.order_id, tx, &cx).await.map(Reply::Done)
}

async fn cancel(command: Cancel, tx: &mut Tx, cx: Context) -> Answer<Cancel> {
    services::cancel(command.order_id, command.reason, tx, &cx).await.map(Reply::Done)
}

async fn ship(Ship { order_id }: Ship, tx: &mut Tx, cx: Context) -> Answer<Ship> {
    // This stands for the carrier, whose word comes a little later.
    let arrival = SystemTime::now() + Duration::from_millis(200);
    tx.publish_at(arrival, &ParcelDelivered { order_id }).await?;
    services::ship(tx, &cx).await.map(Reply::Done)
}

#[cfg(test)]
mod tests {
    use ferrybus::saga::Status;
    use ferrybus::testkit::SagaTest;

    use super::*;

    #[test]
    fn whatever_fails_an_order_has_both_stock_and_payment_or_neither() {
        let checkout = |cooling_off| Checkout {
            order_id: "1".into(),
            items: vec![],
            total: Decimal::ONE,
            refusal: None,
            cooling_off,
        };
        SagaTest::new(&saga().unwrap(), checkout(Duration::ZERO), (0, 0))
            .or(checkout(DAY), (0, 0))
            .event(|_, it| ParcelDelivered { order_id: id(it) })
            .database_only()
            .on(|(reserved, _), _: Reserve| *reserved += 1)
            .on(|(reserved, _), _: Release| *reserved -= 1)
            .on(|(_, charged), _: Charge| *charged += 1)
            .fail_each_step(|run| {
                assert_eq!(
                    run.world,
                    if run.status == Status::Completed { (1, 1) } else { (0, 0) }
                );
            });
    }
}
