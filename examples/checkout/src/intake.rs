//! Where the orders come from.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use rust_decimal::Decimal;

use crate::events::{Item, OrderSubmitted};

/// The made-up order whose first payment meets a gateway that is down.
pub const UNLUCKY_ORDER: &str = "demo-2";

/// Reads the whole file first, so that a mistake in it starts no order.
pub fn read(path: &Path) -> Result<Vec<OrderSubmitted>> {
    let mut text = String::new();
    let reading = File::open(path).and_then(|file| {
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(file)
            .read_to_string(&mut text)
    });
    reading.with_context(|| format!("cannot read {}", path.display()))?;
    let (mut orders, mut lines_by_id) = (Vec::new(), HashMap::new());
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let place = || format!("{}, line {number}", path.display());
        let order: OrderSubmitted = serde_json::from_str(line).map_err(|cause| {
            anyhow!("{}: {}", place(), cause.to_string().replace(" line 1 column", " column"))
        })?;
        if let Some(first) = lines_by_id.insert(order.order_id.clone(), number) {
            bail!("{}: order {:?} is on line {first} too", place(), order.order_id);
        }
        orders.push(order);
    }
    Ok(orders)
}

/// One order for each way that a checkout can go.
pub fn made_up() -> Vec<OrderSubmitted> {
    let baskets = [
        (Some("ada"), "LANTERN", 6, 339),
        (Some("bo"), "TEAPOT", 2, 1495),
        (None, "CANDLE", 12, 85),
        (Some("cy"), "NAPKIN", 600, 29),
        (Some("di"), "CABINET", 20, 12_500),
    ];
    let item = |sku: &str, quantity, cents| Item {
        sku: sku.to_owned(),
        quantity,
        unit_price: Decimal::new(cents, 2),
    };
    let mut orders =
        Vec::from_iter((1..).zip(baskets).map(|(number, (customer, sku, quantity, cents))| {
            OrderSubmitted {
                order_id: format!("demo-{number}"),
                customer_id: customer.map(str::to_owned),
                items: vec![item(sku, quantity, cents)],
                taken_out: Vec::new(),
            }
        }));
    orders[0].items.push(item("DOORMAT", 1, 795));
    orders[0].taken_out.push("DOORMAT".into());
    orders
}
