//! What the services have done, in place of their databases.
//!
//! A message can come twice, so each entry sets a fact about an order and never adds to a total.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrybus::Message;
use rust_decimal::Decimal;
use serde::Serialize;
use tokio::sync::watch;

use crate::events::Cancellation;

/// Longer than a broker takes to notice that an earlier run was killed.
const STALL: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct Record {
    pub dead_lettered: bool,
    /// `Some(false)` once the stock has been released.
    pub reserved: Option<bool>,
    pub charged: Option<Decimal>,
    pub cancelled: Option<Cancellation>,
    pub notified: bool,
    pub shipped: bool,
}

impl Record {
    fn is_confirmed(&self) -> bool {
        self.charged.is_some() && self.notified && self.shipped
    }

    fn is_settled(&self) -> bool {
        self.dead_lettered || self.is_confirmed() || (self.cancelled.is_some() && self.notified)
    }
}

#[derive(Default)]
struct Books {
    records: HashMap<String, Record>,
    settled: usize,
}

#[derive(Clone)]
pub struct Ledger {
    run: Arc<str>,
    narrates: bool,
    books: watch::Sender<Books>,
}

impl Ledger {
    pub fn new(narrates: bool) -> Self {
        Self {
            run: uuid::Uuid::now_v7().to_string().into(),
            narrates,
            books: watch::Sender::default(),
        }
    }

    /// The correlation id of this run's messages. It keeps what an earlier run left behind out of the totals.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// Notes what `service` did about the order that `message` belongs to.
    pub fn note(
        &self,
        service: &str,
        message: &Message,
        what: impl fmt::Display,
        change: impl FnOnce(&mut Record),
    ) {
        let order_id = String::from_utf8_lossy(message.key().map_or(&[], |key| key));
        let is_ours = message.correlation_id() == Some(self.run());
        if self.narrates {
            let earlier = if is_ours { "" } else { " (from an earlier run)" };
            println!("{service:13} {:7} {what}{earlier}", order_id.escape_debug().to_string());
        }
        if is_ours {
            self.books.send_modify(|books| {
                let record = books.records.entry(order_id.into_owned()).or_default();
                books.settled -= usize::from(record.is_settled());
                change(record);
                books.settled += usize::from(record.is_settled());
            });
        }
    }

    /// Waits until this many orders have reached their end.
    pub async fn settled(&self, orders: usize) -> Result<Summary> {
        let mut books = self.books.subscribe();
        while books.borrow_and_update().settled < orders {
            let moved = tokio::time::timeout(STALL, books.changed()).await;
            moved.context(
                "the orders stopped moving; is another checkout running on this broker?",
            )??;
        }
        let records = &books.borrow().records;
        let count =
            |test: &dyn Fn(&Record) -> bool| records.values().filter(|record| test(record)).count();
        ensure!(
            count(&|record| record.cancelled.is_some() && record.reserved == Some(true)) == 0,
            "a cancelled order still holds stock"
        );
        let mut charged =
            records.values().filter_map(|record| record.charged).sum::<Decimal>().normalize();
        charged.rescale(charged.scale().max(2));
        Ok(Summary {
            orders: records.len(),
            confirmed: count(&Record::is_confirmed),
            out_of_stock: count(&|record| record.cancelled == Some(Cancellation::OutOfStock)),
            payment_declined: count(&|record| {
                record.cancelled == Some(Cancellation::PaymentDeclined)
            }),
            dead_lettered: count(&|record| record.dead_lettered),
            charged,
        })
    }
}

#[derive(Serialize)]
pub struct Summary {
    orders: usize,
    confirmed: usize,
    out_of_stock: usize,
    payment_declined: usize,
    pub dead_lettered: usize,
    charged: Decimal,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { orders, confirmed, out_of_stock, payment_declined, dead_lettered, charged } =
            self;
        write!(f, "{orders} orders: {confirmed} confirmed, {out_of_stock} out of stock, ")?;
        write!(f, "{payment_declined} declined, {dead_lettered} dead-lettered. Charged {charged}.")
    }
}
