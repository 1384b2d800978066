//! Reserves stock, and releases it when the payment fails.

use ferrybus::HandlerResult;
use ferrybus::outbox::OutboxExt;

use super::{Context, Inbox, Service, note};
use crate::events::{OrderPlaced, PaymentDeclined, StockRefused, StockReleased, StockReserved};
use crate::ledger::{Fact, Tx};

const MOST_UNITS: i64 = 500;

pub fn handlers(service: Service, inbox: &Inbox) -> Service {
    service.on(inbox.handler(reserve)).on(inbox.handler(release))
}

async fn reserve(order: OrderPlaced, tx: &mut Tx, cx: Context) -> HandlerResult {
    let OrderPlaced { order_id, items, total } = order;
    if items.iter().any(|item| item.quantity > MOST_UNITS) {
        note(tx, &cx, Fact::Refused).await?;
        return Ok(tx.publish(&StockRefused { order_id }).await?);
    }
    note(tx, &cx, Fact::Reserved).await?;
    Ok(tx.publish(&StockReserved { order_id, total }).await?)
}

async fn release(payment: PaymentDeclined, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::Released).await?;
    Ok(tx.publish(&StockReleased { order_id: payment.order_id }).await?)
}
