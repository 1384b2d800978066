//! The SQL broker's log, where the contract suite cannot see it.

mod model;
mod space;
mod upgrade;

use ferrybus::adapter::{Adapter, Delivery, Demand, Monitor, Subscribe, Subscription};
use ferrybus::{Sql, Topic};

use crate::common;

/// Runs a test on an empty database of each kind.
async fn on_each_url(test: impl AsyncFn(&str)) {
    let folder = tempfile::tempdir().expect("a folder");
    test(&format!("sqlite://{}/bus.db", folder.path().display())).await;
    if common::find_server("postgres").is_some() {
        test(&own_database().await).await;
    }
}

/// Space is not freed under an older snapshot of the same database, which other tests hold.
async fn own_database() -> String {
    let (server, name) = (common::server("postgres"), format!("d{:08x}", fastrand::u32(..)));
    crate::run(&crate::connect(&server).await, &format!("CREATE DATABASE {name}")).await;
    format!("{server}?dbname={name}")
}

fn with_option(url: &str, option: &str) -> String {
    format!("{url}{}{option}", if url.contains('?') { '&' } else { '?' })
}

/// No runtime renews its instances' leases, so they are long.
async fn adapter(url: &str) -> Sql {
    Sql::connect(&with_option(url, "lease=1h")).await.expect("an adapter")
}

async fn join(sql: &Sql, topic: &Topic, group: &str) -> Box<dyn Subscription> {
    let request = Subscribe::new(group.into(), vec![topic.clone()], 1024, Monitor::new(drop));
    sql.subscribe(request).await.expect("an instance")
}

async fn receive(instance: &dyn Subscription, messages: usize, bytes: usize) -> Vec<Delivery> {
    let receiving = instance.receive(Demand::new(messages, bytes));
    let received = tokio::time::timeout(std::time::Duration::from_secs(90), receiving).await;
    received.expect("a message in time").expect("deliveries")
}

async fn acknowledge(instance: &dyn Subscription, deliveries: &[Delivery]) {
    let receipts = Vec::from_iter(deliveries.iter().map(|delivery| delivery.receipt));
    assert!(instance.acknowledge(&receipts).await.iter().all(Result::is_ok));
}

fn text(delivery: &Delivery) -> &str {
    str::from_utf8(delivery.message.body()).expect("text").trim_end()
}
