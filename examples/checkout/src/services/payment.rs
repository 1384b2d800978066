//! Charges the customer once the stock is reserved.

use ferrybus::HandlerResult;
use rust_decimal::Decimal;

use super::{Context, Service, note};
use crate::events::{PaymentDeclined, PaymentTaken, StockReserved};
use crate::orders::UNLUCKY_ORDER;

const CARD_LIMIT: i64 = 2000;

pub fn handlers(service: Service) -> Service {
    service.on(charge)
}

async fn charge(stock: StockReserved, cx: Context) -> HandlerResult {
    let StockReserved { order_id, total } = stock;
    if order_id == UNLUCKY_ORDER && cx.attempt() == 1 {
        note(&cx, "RETRY: the gateway timed out, so it is tried again in about a second", |_| ());
        return Err("the gateway timed out".into());
    }
    // A declined card is an answer and not an error, so it is published and never retried.
    if total > Decimal::from(CARD_LIMIT) {
        note(&cx, "declined", |_| ());
        return Ok(cx.publish(&PaymentDeclined { order_id }).await?);
    }
    note(&cx, format_args!("charged {total} on attempt {}", cx.attempt()), |record| {
        record.charged = Some(total)
    });
    Ok(cx.publish(&PaymentTaken { order_id }).await?)
}
