//! Reserves stock, and releases it when the payment fails.

use ferrybus::HandlerResult;

use super::{Context, Service, note};
use crate::events::{OrderPlaced, PaymentDeclined, StockRefused, StockReleased, StockReserved};

const MOST_UNITS: i64 = 500;

pub fn handlers(service: Service) -> Service {
    service.on(reserve).on(release)
}

async fn reserve(order: OrderPlaced, cx: Context) -> HandlerResult {
    let OrderPlaced { order_id, items, total } = order;
    if items.iter().any(|item| item.quantity > MOST_UNITS) {
        note(&cx, "out of stock", |_| ());
        return Ok(cx.publish(&StockRefused { order_id }).await?);
    }
    // A duplicate must not reserve again what was released.
    note(&cx, "reserved", |record| _ = record.reserved.get_or_insert(true));
    Ok(cx.publish(&StockReserved { order_id, total }).await?)
}

async fn release(payment: PaymentDeclined, cx: Context) -> HandlerResult {
    note(&cx, "released", |record| record.reserved = Some(false));
    Ok(cx.publish(&StockReleased { order_id: payment.order_id }).await?)
}
