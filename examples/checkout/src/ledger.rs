//! What the services have done, in the database that they share with the outbox and the inbox.
//!
//! Each entry is a plain insert. The totals are exact only because each message has its effect once.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrybus::outbox::OutboxExt;
use ferrybus::sqlx::{self, Any, AnyConnection, AnyPool, Transaction};
use ferrybus::{DeadLetter, IntegrationEvent, Message};
use rust_decimal::Decimal;
use serde::Serialize;

use crate::Mode;
use crate::events::{Cancellation, OrderSubmitted};

/// Longer than a broker takes to notice that an earlier run was killed.
const STALL: Duration = Duration::from_secs(90);
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS checkout_shop (one integer PRIMARY KEY, id text NOT NULL, mode text NOT NULL);
    CREATE TABLE IF NOT EXISTS checkout_orders (id text PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS checkout_facts (order_id text NOT NULL, fact text NOT NULL, amount text NOT NULL)";

pub type Tx = Transaction<'static, Any>;

#[derive(Clone, Copy)]
pub enum Fact {
    Placed(Decimal),
    Reserved,
    Released,
    Refused,
    Declined,
    Charged(Decimal),
    Confirmed,
    Cancelled(Cancellation),
    Notified,
    Shipped,
    DeadLettered,
}

impl Fact {
    fn name(self) -> &'static str {
        match self {
            Self::Placed(_) => "placed",
            Self::Reserved => "reserved",
            Self::Released => "released",
            Self::Refused => "out of stock",
            Self::Declined => "declined",
            Self::Charged(_) => "charged",
            Self::Confirmed => "confirmed",
            Self::Cancelled(Cancellation::OutOfStock) => "cancelled: no stock",
            Self::Cancelled(Cancellation::PaymentDeclined) => "cancelled: no payment",
            Self::Cancelled(Cancellation::TimedOut) => "cancelled: no answer",
            Self::Cancelled(Cancellation::Withdrawn) => "cancelled: withdrawn",
            Self::Notified => "mailed the customer",
            Self::Shipped => "shipped",
            Self::DeadLettered => "DEAD LETTER",
        }
    }
}

#[derive(Clone)]
pub struct Ledger {
    pub pool: AnyPool,
    /// The correlation id of this database's messages. It keeps what others left on the broker out of the totals.
    shop: Arc<str>,
    narrates: bool,
}

fn order_id(message: &Message) -> String {
    String::from_utf8_lossy(message.key().map_or(&[], |key| key)).into_owned()
}

impl Ledger {
    pub async fn open(pool: AnyPool, mode: Mode, narrates: bool) -> Result<Self> {
        sqlx::raw_sql(TABLES).execute(&pool).await?;
        let (id, mode) = (uuid::Uuid::now_v7().to_string(), format!("{mode:?}").to_lowercase());
        let name =
            sqlx::query("INSERT INTO checkout_shop VALUES (1, $1, $2) ON CONFLICT DO NOTHING");
        name.bind(id).bind(&mode).execute(&pool).await?;
        let (shop, first_mode): (String, String) =
            sqlx::query_as("SELECT id, mode FROM checkout_shop").fetch_one(&pool).await?;
        ensure!(mode == first_mode, "this database's orders need --mode {first_mode}");
        Ok(Self { pool, shop: shop.into(), narrates })
    }

    /// Saves an order and announces it. Returns `false`, and does neither, if it is there already.
    pub async fn submit(&self, tx: &mut Tx, order: &OrderSubmitted) -> Result<bool> {
        let save = sqlx::query("INSERT INTO checkout_orders VALUES ($1) ON CONFLICT DO NOTHING");
        let is_new = save.bind(&order.order_id).execute(&mut **tx).await?.rows_affected() == 1;
        if is_new {
            tx.publish_message(
                OrderSubmitted::TOPIC,
                Message::from_event(order)?.with_correlation_id(&self.shop),
            )
            .await?;
        }
        Ok(is_new)
    }

    fn is_ours(&self, message: &Message) -> bool {
        message.correlation_id() == Some(&self.shop)
    }

    /// The id of a message's order here. One that an earlier run left on the broker keeps apart from ours.
    pub fn local_id(&self, message: &Message) -> String {
        match self.is_ours(message) {
            true => order_id(message),
            false => {
                format!("{}@{}", order_id(message), message.correlation_id().unwrap_or_default())
            }
        }
    }

    pub fn narrate(&self, service: &str, message: &Message, what: impl fmt::Display) {
        if self.narrates {
            let earlier = if self.is_ours(message) { "" } else { " (from an earlier run)" };
            println!(
                "{service:13} {:7} {what}{earlier}",
                order_id(message).escape_debug().to_string()
            );
        }
    }

    /// Records a fact about the order that `message` belongs to. Gives it in words.
    pub async fn record(
        &self,
        connection: &mut AnyConnection,
        message: &Message,
        fact: Fact,
    ) -> sqlx::Result<String> {
        let amount = if let Fact::Placed(amount) | Fact::Charged(amount) = fact {
            amount.to_string()
        } else {
            String::new()
        };
        if self.is_ours(message) {
            let insert = sqlx::query("INSERT INTO checkout_facts VALUES ($1, $2, $3)")
                .bind(order_id(message));
            insert.bind(fact.name()).bind(&amount).execute(connection).await?;
        }
        Ok(format!("{} {amount}", fact.name()).trim_end().to_owned())
    }

    /// This is no part of a handler's transaction, so it may be recorded twice.
    pub async fn record_dead(&self, letter: &DeadLetter) -> sqlx::Result<String> {
        self.record(&mut *self.pool.acquire().await?, letter.message(), Fact::DeadLettered).await
    }

    pub async fn orders(&self) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT count(*) FROM checkout_orders").fetch_one(&self.pool).await?)
    }

    async fn orders_with(&self, either: Fact, or: Fact) -> Result<i64> {
        let count = sqlx::query_scalar(
            "SELECT count(DISTINCT order_id) FROM checkout_facts WHERE fact IN ($1, $2)",
        );
        Ok(count.bind(either.name()).bind(or.name()).fetch_one(&self.pool).await?)
    }

    /// Waits until every order has reached its end.
    pub async fn settled(&self) -> Result<Summary> {
        let (orders, mut latest) = (self.orders().await?, (HashMap::new(), Instant::now()));
        loop {
            let ended = self.orders_with(Fact::Notified, Fact::DeadLettered).await?;
            let counts = sqlx::query_as("SELECT fact, count(*) FROM checkout_facts GROUP BY fact");
            let counts = HashMap::<String, i64>::from_iter(counts.fetch_all(&self.pool).await?);
            let count = |fact: Fact| counts.get(fact.name()).copied().unwrap_or(0);
            if ended == orders && count(Fact::Shipped) == count(Fact::Confirmed) {
                ensure!(!self.holds_stock_in_vain().await?, "a cancelled order still holds stock");
                return Ok(Summary {
                    orders,
                    confirmed: count(Fact::Shipped),
                    out_of_stock: count(Fact::Cancelled(Cancellation::OutOfStock)),
                    payment_declined: count(Fact::Cancelled(Cancellation::PaymentDeclined)),
                    withdrawn: count(Fact::Cancelled(Cancellation::Withdrawn)),
                    dead_lettered: self.orders_with(Fact::DeadLettered, Fact::DeadLettered).await?,
                    charged: self.charged().await?,
                });
            } else if counts != latest.0 {
                latest = (counts, Instant::now());
            }
            ensure!(
                latest.1.elapsed() < STALL,
                "the orders stopped moving; is another checkout running on this broker?"
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn holds_stock_in_vain(&self) -> Result<bool> {
        let holders = sqlx::query(
            "SELECT order_id FROM checkout_facts GROUP BY order_id
             HAVING count(*) FILTER (WHERE fact LIKE 'cancelled%') > 0
                AND count(*) FILTER (WHERE fact = $1) <> count(*) FILTER (WHERE fact = $2)",
        );
        let holders = holders.bind(Fact::Reserved.name()).bind(Fact::Released.name());
        Ok(holders.fetch_optional(&self.pool).await?.is_some())
    }

    async fn charged(&self) -> Result<Decimal> {
        let amounts = sqlx::query_scalar("SELECT amount FROM checkout_facts WHERE fact = $1");
        let amounts: Vec<String> =
            amounts.bind(Fact::Charged(Decimal::ZERO).name()).fetch_all(&self.pool).await?;
        let sum: Result<Decimal, _> =
            amounts.iter().map(|amount| Decimal::from_str_exact(amount)).sum();
        let mut charged = sum.map_err(anyhow::Error::msg)?.normalize();
        charged.rescale(charged.scale().max(2));
        Ok(charged)
    }
}

#[derive(Serialize)]
pub struct Summary {
    orders: i64,
    confirmed: i64,
    out_of_stock: i64,
    payment_declined: i64,
    #[serde(skip_serializing_if = "is_zero")]
    withdrawn: i64,
    pub dead_lettered: i64,
    charged: Decimal,
}

fn is_zero(count: &i64) -> bool {
    *count == 0
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            orders, confirmed, out_of_stock, payment_declined, dead_lettered, charged, ..
        } = self;
        write!(f, "{orders} orders: {confirmed} confirmed, {out_of_stock} out of stock, ")?;
        if self.withdrawn > 0 {
            write!(f, "{} withdrawn, ", self.withdrawn)?;
        }
        write!(f, "{payment_declined} declined, {dead_lettered} dead-lettered. Charged {charged}.")
    }
}
