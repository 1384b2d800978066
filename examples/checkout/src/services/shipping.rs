//! Ships confirmed orders.

use ferrybus::HandlerResult;

use super::{Context, Service, note};
use crate::events::OrderConfirmed;

pub fn handlers(service: Service) -> Service {
    service.on(ship)
}

async fn ship(_: OrderConfirmed, cx: Context) -> HandlerResult {
    note(&cx, "shipped", |record| record.shipped = true);
    Ok(())
}
