//! Ships confirmed orders.

use ferrybus::HandlerResult;

use super::{Context, Inbox, Service, note};
use crate::events::OrderConfirmed;
use crate::ledger::{Fact, Tx};

pub fn handlers(service: Service, inbox: &Inbox) -> Service {
    service.on(inbox.handler(ship))
}

async fn ship(_: OrderConfirmed, tx: &mut Tx, cx: Context) -> HandlerResult {
    note(tx, &cx, Fact::Shipped).await
}
