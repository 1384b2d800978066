//! Saves an order and announces it atomically, and charges it once.

use std::time::Duration;

use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::sqlite::SqliteConnectOptions;
use ferrybus::sqlx::{self, Sqlite, SqlitePool, Transaction};
use ferrybus::{Context, HandlerResult, IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};

const ORDERS: Topic = Topic::ordered("orders");

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "order.placed", topic = ORDERS, key = order_id)]
struct OrderPlaced {
    order_id: String,
}

async fn charge(
    order: OrderPlaced,
    tx: &mut Transaction<'static, Sqlite>,
    _: Context,
) -> HandlerResult {
    sqlx::query("INSERT INTO charges VALUES ($1)").bind(&order.order_id).execute(&mut **tx).await?;
    println!("charged {}", order.order_id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), ferrybus::BoxError> {
    let pool = SqlitePool::connect_with(
        SqliteConnectOptions::new().filename("shop.db").create_if_missing(true),
    )
    .await?;
    sqlx::raw_sql(
        "CREATE TABLE IF NOT EXISTS orders (id); CREATE TABLE IF NOT EXISTS charges (id)",
    )
    .execute(&pool)
    .await?;
    let (outbox, inbox) = (Outbox::open(pool.clone()).await?, Inbox::open(pool.clone()).await?);
    let bus = ferrybus::connect("memory://").await?;
    let payments = bus.consumer("payments").on(inbox.handler(charge)).start().await?;

    let mut tx = pool.begin().await?;
    sqlx::query("INSERT INTO orders VALUES ('1001')").execute(&mut *tx).await?;
    tx.publish(&OrderPlaced { order_id: "1001".into() }).await?;
    tx.commit().await?;

    outbox.relay(&bus).run_until(payments.idle_for(Duration::from_secs(1))).await?;
    Ok(payments.stop().await?)
}
