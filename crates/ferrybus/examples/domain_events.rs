//! A domain event is handled in the caller's unit of work, which turns it into an integration event.

use ferrybus::{Dispatcher, DomainEvent, HandlerError, HandlerResult, IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};

const STOCK: Topic = Topic::unordered("stock").allow_no_group();

#[derive(DomainEvent)]
struct StockCounted {
    sku: &'static str,
    units: u32,
}

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "stock.low", topic = STOCK)]
struct StockLow {
    sku: String,
}

#[derive(Default)]
struct UnitOfWork {
    to_publish: Vec<StockLow>,
}

async fn warn_if_low(count: &StockCounted, work: &mut UnitOfWork) -> HandlerResult {
    work.to_publish.extend((count.units < 10).then(|| StockLow { sku: count.sku.into() }));
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), HandlerError> {
    let dispatcher = Dispatcher::new().on(warn_if_low);
    let mut work = UnitOfWork::default();
    dispatcher.dispatch(&StockCounted { sku: "LANTERN", units: 3 }, &mut work).await?;

    let bus = ferrybus::connect("memory://").await?;
    for event in &work.to_publish {
        bus.publish(event).await?;
        println!("announced that {} is low", event.sku);
    }
    Ok(())
}
