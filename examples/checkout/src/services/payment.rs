//! Charges the customer once the stock is reserved.

use ferrybus::HandlerResult;
use ferrybus::outbox::OutboxExt;
use rust_decimal::Decimal;

use super::{Context, Inbox, Service, note};
use crate::events::{PaymentDeclined, PaymentTaken, StockReserved};
use crate::ledger::{Fact, Tx};
use crate::orders::UNLUCKY_ORDER;

const CARD_LIMIT: i64 = 2000;

pub fn handlers(service: Service, inbox: &Inbox) -> Service {
    service.on(inbox.handler(charge))
}

async fn charge(stock: StockReserved, tx: &mut Tx, cx: Context) -> HandlerResult {
    let StockReserved { order_id, total } = stock;
    if order_id == UNLUCKY_ORDER && cx.attempt() == 1 {
        let words = "RETRY: the gateway timed out, so it is tried again in about a second";
        cx.state().narrate(cx.group(), cx.message(), words);
        return Err("the gateway timed out".into());
    }
    // A declined card is an answer and not an error, so it is published and never retried.
    if total > Decimal::from(CARD_LIMIT) {
        note(tx, &cx, Fact::Declined).await?;
        return Ok(tx.publish(&PaymentDeclined { order_id }).await?);
    }
    note(tx, &cx, Fact::Charged(total)).await?;
    Ok(tx.publish(&PaymentTaken { order_id }).await?)
}
