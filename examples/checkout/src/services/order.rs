//! Checks new orders, and decides how each one ends.

use ferrybus::outbox::OutboxExt;
use ferrybus::{HandlerError, HandlerResult, ResultExt};
use rust_decimal::Decimal;

use super::{Context, Inbox, Service, note};
use crate::events::{
    Cancellation, Item, OrderCancelled, OrderConfirmed, OrderPlaced, OrderSubmitted, PaymentTaken,
    StockRefused, StockReleased,
};
use crate::ledger::{Fact, Tx};

pub fn handlers(service: Service, inbox: &Inbox) -> Service {
    service
        .on(inbox.handler(place))
        .on(inbox.handler(confirm))
        .on(inbox.handler(cancel_unstocked))
        .on(inbox.handler(cancel_unpaid))
}

async fn place(order: OrderSubmitted, tx: &mut Tx, cx: Context) -> HandlerResult {
    let OrderSubmitted { order_id, customer_id, items } = order;
    if customer_id.is_none_or(|id| id.trim().is_empty()) {
        return Err(HandlerError::permanent("the order has no customer"));
    }
    if let Some(Item { sku, quantity, .. }) = items.iter().find(|item| item.quantity <= 0) {
        return Err(HandlerError::permanent(format!("the quantity of {sku} is {quantity}")));
    }
    let add = |sum: Decimal, item: &Item| {
        sum.checked_add(item.unit_price.checked_mul(item.quantity.into())?)
    };
    let total = items
        .iter()
        .try_fold(Decimal::ZERO, add)
        .ok_or("the total is too large to compute")
        .permanent()?;
    note(tx, &cx, Fact::Placed(total)).await?;
    Ok(tx.publish(&OrderPlaced { order_id, items, total }).await?)
}

async fn confirm(payment: PaymentTaken, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::Confirmed).await?;
    Ok(tx.publish(&OrderConfirmed { order_id: payment.order_id }).await?)
}

async fn cancel_unstocked(stock: StockRefused, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::OutOfStock).await?;
    Ok(tx
        .publish(&OrderCancelled { order_id: stock.order_id, reason: Cancellation::OutOfStock })
        .await?)
}

async fn cancel_unpaid(stock: StockReleased, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::PaymentDeclined).await?;
    Ok(tx
        .publish(&OrderCancelled {
            order_id: stock.order_id,
            reason: Cancellation::PaymentDeclined,
        })
        .await?)
}
