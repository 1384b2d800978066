//! Checks new orders, and decides how each one ends.

use ferrybus::{HandlerError, HandlerResult, ResultExt};
use rust_decimal::Decimal;

use super::{Context, Service, note};
use crate::events::{
    Cancellation, Item, OrderCancelled, OrderConfirmed, OrderPlaced, OrderSubmitted, PaymentTaken,
    StockRefused, StockReleased,
};

pub fn handlers(service: Service) -> Service {
    service
        .on(place)
        .on(confirm)
        .on(|stock: StockRefused, cx| cancel(stock.order_id, Cancellation::OutOfStock, cx))
        .on(|stock: StockReleased, cx| cancel(stock.order_id, Cancellation::PaymentDeclined, cx))
}

async fn place(order: OrderSubmitted, cx: Context) -> HandlerResult {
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
    note(&cx, format_args!("placed, for {total}"), |_| ());
    Ok(cx.publish(&OrderPlaced { order_id, items, total }).await?)
}

async fn confirm(payment: PaymentTaken, cx: Context) -> HandlerResult {
    note(&cx, "confirmed", |_| ());
    Ok(cx.publish(&OrderConfirmed { order_id: payment.order_id }).await?)
}

async fn cancel(order_id: String, reason: Cancellation, cx: Context) -> HandlerResult {
    note(&cx, "cancelled", |record| record.cancelled = Some(reason));
    Ok(cx.publish(&OrderCancelled { order_id, reason }).await?)
}
