//! Each service is a group, with a handler for each event that it reacts to.

mod inventory;
mod notification;
mod order;
mod payment;
mod shipping;

use ferrybus::{Bus, Consumer, DeadLetter, RunningConsumer};
use futures_util::future::try_join_all;

use crate::ledger::{Ledger, Record};

type Context = ferrybus::Context<Ledger>;
type Service = Consumer<Ledger>;

fn note(cx: &Context, what: impl std::fmt::Display, change: impl FnOnce(&mut Record)) {
    cx.state().note(cx.group(), cx.message(), what, change);
}

/// Once this returns, no event can be missed.
pub async fn start(bus: &Bus, ledger: &Ledger) -> ferrybus::Result<Vec<RunningConsumer>> {
    let service = |group: &str| {
        let alerted = ledger.clone();
        let alert = move |letter: DeadLetter| {
            let what = format!("DEAD LETTER: {}", letter.failure().reason().escape_debug());
            alerted.note(letter.failure().group(), letter.message(), what, |record| {
                record.dead_lettered = true
            });
            std::future::ready(())
        };
        bus.consumer(group).state(ledger.clone()).concurrency(64).on_dead_letter(alert)
    };
    let services = [
        order::handlers(service("order")),
        inventory::handlers(service("inventory")),
        payment::handlers(service("payment")),
        notification::handlers(service("notification")),
        shipping::handlers(service("shipping")),
    ];
    try_join_all(services.map(Consumer::start)).await
}
