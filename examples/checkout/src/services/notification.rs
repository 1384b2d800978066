//! Tells the customer how the order ended.

use ferrybus::HandlerResult;

use super::{Context, Inbox, Service, note};
use crate::events::{OrderCancelled, OrderConfirmed};
use crate::ledger::{Fact, Tx};

pub fn handlers(service: Service, inbox: &Inbox) -> Service {
    service.on(inbox.handler(mail::<OrderConfirmed>)).on(inbox.handler(mail::<OrderCancelled>))
}

async fn mail<Ending>(_: Ending, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::Notified).await
}
