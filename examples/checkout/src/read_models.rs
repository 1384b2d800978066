//! The orders' events as tables, and pages of them. A page starts after the last row of the one before.

use ferrybus::BoxError;
use ferrybus::eventstore::{Aggregate, Projection, StoredEvent, Tables};
use ferrybus::sqlx::{self, Any, AnyPool};
use serde_json::{Value, json};

use crate::events::Cancellation;
use crate::order::{Event, Order};

const PAGE: i64 = 50;

fn status_of(reason: Cancellation) -> &'static str {
    match reason {
        Cancellation::OutOfStock => "out_of_stock",
        Cancellation::PaymentDeclined => "payment_declined",
        Cancellation::TimedOut => "timed_out",
        Cancellation::Withdrawn => "withdrawn",
    }
}

/// A row for each order. It is kept in the background, so it may be a moment behind.
pub struct Summaries;

impl Projection<Any> for Summaries {
    const NAME: &'static str = "order summaries";
    const AGGREGATES: &'static [&'static str] = &[Order::NAME];
    const TABLES: &'static [&'static str] = &["order_summaries"];
    const CREATE: &'static str = "CREATE TABLE {order_summaries}
        (order_id text PRIMARY KEY, customer_id text, status text, lines bigint, charged text)";

    async fn apply(
        &self,
        event: &StoredEvent,
        tables: &mut Tables<'_, Any>,
    ) -> Result<(), BoxError> {
        let id = &event.aggregate_id;
        let count = "UPDATE {order_summaries} SET lines = lines + $2 WHERE order_id = $1";
        let end = "UPDATE {order_summaries} SET status = $2, charged = $3 WHERE order_id = $1";
        let change = match event.decode::<Order>()? {
            Event::Created { customer_id } => tables
                .query("INSERT INTO {order_summaries} VALUES ($1, $2, 'open', 0, '0')")
                .bind(id)
                .bind(customer_id),
            Event::ItemAdded(_) => tables.query(count).bind(id).bind(1_i64),
            Event::ItemRemoved { .. } => tables.query(count).bind(id).bind(-1_i64),
            Event::Confirmed { total } => {
                tables.query(end).bind(id).bind("confirmed").bind(total.to_string())
            }
            Event::Cancelled { reason } => {
                tables.query(end).bind(id).bind(status_of(reason)).bind("0")
            }
        };
        Ok(change.execute(tables.connection()).await.map(drop)?)
    }
}

pub async fn summaries(pool: &AnyPool, after: &str) -> sqlx::Result<Value> {
    let page = sqlx::query_as(
        "SELECT * FROM order_summaries WHERE order_id > $1 ORDER BY order_id LIMIT $2",
    );
    let rows: Vec<(String, String, String, i64, String)> =
        page.bind(after).bind(PAGE).fetch_all(pool).await?;
    let next = rows.get(PAGE as usize - 1).map(|last| &last.0);
    let orders = rows.iter().map(|(order_id, customer_id, status, lines, charged)| {
        json!({"order_id": order_id, "customer_id": customer_id, "status": status, "lines": lines, "charged": charged})
    });
    Ok(json!({"orders": Value::from_iter(orders), "next": next}))
}

/// Each order with its lines. It is kept inline, so it changes in the same commit as the order.
pub struct Details;

impl Projection<Any> for Details {
    const NAME: &'static str = "order details";
    const AGGREGATES: &'static [&'static str] = &[Order::NAME];
    const TABLES: &'static [&'static str] = &["order_details", "order_lines"];
    const CREATE: &'static str = "
        CREATE TABLE {order_details} (order_id text PRIMARY KEY, customer_id text, status text);
        CREATE TABLE {order_lines} (order_id text, line bigint, sku text, quantity bigint, unit_price text,
            PRIMARY KEY (order_id, line))";

    async fn apply(
        &self,
        event: &StoredEvent,
        tables: &mut Tables<'_, Any>,
    ) -> Result<(), BoxError> {
        let id = &event.aggregate_id;
        let end = "UPDATE {order_details} SET status = $2 WHERE order_id = $1";
        let change = match event.decode::<Order>()? {
            Event::Created { customer_id } => tables
                .query("INSERT INTO {order_details} VALUES ($1, $2, 'open')")
                .bind(id)
                .bind(customer_id),
            Event::ItemAdded(item) => tables
                .query("INSERT INTO {order_lines} VALUES ($1, $2, $3, $4, $5)")
                .bind(id)
                .bind(event.version as i64)
                .bind(item.sku)
                .bind(item.quantity)
                .bind(item.unit_price.to_string()),
            Event::ItemRemoved { sku } => tables
                .query(
                    "DELETE FROM {order_lines} WHERE order_id = $1
                 AND line = (SELECT max(line) FROM {order_lines} WHERE order_id = $1 AND sku = $2)",
                )
                .bind(id)
                .bind(sku),
            Event::Confirmed { .. } => tables.query(end).bind(id).bind("confirmed"),
            Event::Cancelled { reason } => tables.query(end).bind(id).bind(status_of(reason)),
        };
        Ok(change.execute(tables.connection()).await.map(drop)?)
    }
}

pub async fn detail(pool: &AnyPool, order_id: &str, after: i64) -> sqlx::Result<Value> {
    let head = sqlx::query_as("SELECT customer_id, status FROM order_details WHERE order_id = $1");
    let (customer_id, status): (String, String) = head.bind(order_id).fetch_one(pool).await?;
    let page = sqlx::query_as(
        "SELECT line, sku, quantity, unit_price FROM order_lines WHERE order_id = $1 AND line > $2 ORDER BY line LIMIT $3",
    );
    let rows: Vec<(i64, String, i64, String)> =
        page.bind(order_id).bind(after).bind(PAGE).fetch_all(pool).await?;
    let next = rows.get(PAGE as usize - 1).map(|last| last.0);
    let items = rows.iter().map(|(_, sku, quantity, unit_price)| {
        json!({"sku": sku, "quantity": quantity, "unit_price": unit_price})
    });
    Ok(
        json!({"customer_id": customer_id, "status": status, "items": Value::from_iter(items), "next": next}),
    )
}
