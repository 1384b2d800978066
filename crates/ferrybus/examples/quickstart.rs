//! The README's first example.

use ferrybus::{Context, HandlerResult, IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};

const ORDERS: Topic = Topic::ordered("orders");

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", topic = ORDERS, key = order_id)]
struct OrderPlaced {
    order_id: String,
    cents: u64,
}

async fn charge(order: OrderPlaced, cx: Context) -> HandlerResult {
    println!("charging {} cents for {}, attempt {}", order.cents, order.order_id, cx.attempt());
    Ok(()) // `?` means retry; `.permanent()?` means dead-letter now
}

#[tokio::main]
async fn main() -> ferrybus::Result<()> {
    let bus = ferrybus::connect("sqlite://ferrybus.db").await?; // or kafka://…, sqs://…
    let payments = bus.consumer("payments").on(charge).start().await?;

    bus.publish(&OrderPlaced { order_id: "1001".into(), cents: 2034 }).await?;

    payments.idle_for(std::time::Duration::from_secs(1)).await;
    payments.stop().await
}
