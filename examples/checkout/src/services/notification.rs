//! Tells the customer how the order ended.

use ferrybus::HandlerResult;

use super::{Context, Service, note};
use crate::events::{Cancellation, OrderCancelled, OrderConfirmed};

pub fn handlers(service: Service) -> Service {
    service.on(thank).on(apologise)
}

async fn thank(_: OrderConfirmed, cx: Context) -> HandlerResult {
    note(&cx, "mailed: thank you", |record| record.notified = true);
    Ok(())
}

async fn apologise(order: OrderCancelled, cx: Context) -> HandlerResult {
    let mail = match order.reason {
        Cancellation::OutOfStock => "mailed: sorry, we are out of stock",
        Cancellation::PaymentDeclined => "mailed: sorry, your card was declined",
    };
    note(&cx, mail, |record| record.notified = true);
    Ok(())
}
