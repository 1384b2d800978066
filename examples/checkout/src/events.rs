//! The contracts between the services. Every topic keeps one order's events in order.

use ferrybus::schema::AsyncApi;
use ferrybus::{IntegrationEvent, Topic};
use rust_decimal::Decimal;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

const SUBMISSIONS: Topic = Topic::ordered("checkout.submissions");
const ORDERS: Topic = Topic::ordered("checkout.orders");
const STOCK: Topic = Topic::ordered("checkout.stock");
const PAYMENTS: Topic = Topic::ordered("checkout.payments");
const PARCELS: Topic = Topic::ordered("checkout.parcels");

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Item {
    pub sku: String,
    pub quantity: i64,
    #[serde(deserialize_with = "exact")]
    pub unit_price: Decimal,
}

/// Reads a price from its digits, quoted or not. One that would have to be rounded is an error.
fn exact<'de, D: Deserializer<'de>>(json: D) -> Result<Decimal, D::Error> {
    let text = <&RawValue>::deserialize(json)?.get();
    Decimal::from_str_exact(text.trim_matches('"'))
        .map_err(|cause| serde::de::Error::custom(format!("price {text:?}: {cause}")))
}

/// What the shop front sent, still unchecked.
#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "order.submitted", topic = SUBMISSIONS, key = order_id)]
pub struct OrderSubmitted {
    pub order_id: String,
    pub customer_id: Option<String>,
    pub items: Vec<Item>,
    /// The articles that the customer took out of the basket again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taken_out: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "order.placed", topic = ORDERS, key = order_id)]
pub struct OrderPlaced {
    pub order_id: String,
    pub items: Vec<Item>,
    pub total: Decimal,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "order.confirmed", topic = ORDERS, key = order_id)]
pub struct OrderConfirmed {
    pub order_id: String,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "order.cancelled", topic = ORDERS, key = order_id)]
pub struct OrderCancelled {
    pub order_id: String,
    pub reason: Cancellation,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cancellation {
    OutOfStock,
    PaymentDeclined,
    TimedOut,
    Withdrawn,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "stock.reserved", topic = STOCK, key = order_id)]
pub struct StockReserved {
    pub order_id: String,
    pub total: Decimal,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "stock.refused", topic = STOCK, key = order_id)]
pub struct StockRefused {
    pub order_id: String,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "stock.released", topic = STOCK, key = order_id)]
pub struct StockReleased {
    pub order_id: String,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "payment.taken", topic = PAYMENTS, key = order_id)]
pub struct PaymentTaken {
    pub order_id: String,
}

#[derive(Serialize, Deserialize, JsonSchema, IntegrationEvent)]
#[event(name = "payment.declined", topic = PAYMENTS, key = order_id)]
pub struct PaymentDeclined {
    pub order_id: String,
}

/// The carrier's word.
#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "parcel.delivered", topic = PARCELS, key = order_id)]
pub struct ParcelDelivered {
    pub order_id: String,
}

/// What the order service sends and receives in choreography.
pub fn order_service() -> AsyncApi {
    AsyncApi::new("Order service", env!("CARGO_PKG_VERSION"))
        .receives::<OrderSubmitted>()
        .receives::<StockRefused>()
        .receives::<StockReleased>()
        .receives::<PaymentTaken>()
        .sends::<OrderPlaced>()
        .sends::<OrderConfirmed>()
        .sends::<OrderCancelled>()
}
