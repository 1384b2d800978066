//! The checkout as a saga: one definition says what comes next, and the services only answer.

use std::time::Duration;

use ferrybus::saga::{Command, Participant, Reply, Saga, Step};
use ferrybus::sqlx::Any;
use ferrybus::{Consumer, HandlerError, HandlerResult};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::commands::{Cancel, Charge, Confirm, Release, Reserve, Ship};
use crate::events::{Cancellation, Item, OrderPlaced, OrderSubmitted};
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
}

pub fn saga() -> ferrybus::Result<Saga<Checkout>> {
    let id = |it: &Checkout| it.order_id.clone();
    Saga::builder("checkout", 1)
        .timeout(Duration::from_secs(24 * 3600))
        .step(
            Step::new("reserve stock", move |it| Reserve {
                order_id: id(it),
                items: it.items.clone(),
            })
            .on_refused(|it, ()| it.refusal = Some(Cancellation::OutOfStock))
            .compensate(move |it| Release { order_id: id(it) }),
        )
        .pivot(
            Step::new("take payment", move |it| Charge { order_id: id(it), total: it.total })
                .on_refused(|it, ()| it.refusal = Some(Cancellation::PaymentDeclined)),
        )
        .then(Step::new("confirm order", move |it| Confirm { order_id: id(it) }))
        .then(Step::new("ship parcel", move |it| Ship { order_id: id(it) }))
        .if_aborted(move |it| Cancel {
            order_id: id(it),
            reason: it.refusal.unwrap_or(Cancellation::TimedOut),
        })
        .build()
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
    let (shop, checkout) = (cx.state(), Checkout { order_id, items, total, refusal: None });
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

async fn ship(_: Ship, tx: &mut Tx, cx: Context) -> Answer<Ship> {
    services::ship(tx, &cx).await.map(Reply::Done)
}

#[cfg(test)]
mod tests {
    use ferrybus::saga::Status;
    use ferrybus::testkit::SagaTest;

    use super::*;

    #[test]
    fn whatever_fails_an_order_has_both_stock_and_payment_or_neither() {
        let checkout =
            Checkout { order_id: "1".into(), items: vec![], total: Decimal::ONE, refusal: None };
        SagaTest::new(&saga().unwrap(), checkout, (0, 0))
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
