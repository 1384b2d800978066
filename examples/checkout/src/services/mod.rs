//! Each service is a group, with a handler for each event that it reacts to. A handler's writes and
//! events commit together with the inbox's record of its message.

mod inventory;
mod notification;
mod order;
mod payment;
mod shipping;

use ferrybus::sqlx::Any;
use ferrybus::{Bus, Consumer, DeadLetter, HandlerResult, RunningConsumer};
use futures_util::future::try_join_all;

use crate::ledger::{Fact, Ledger, Tx};

type Context = ferrybus::Context<Ledger>;
type Inbox = ferrybus::inbox::Inbox<Any>;
type Service = Consumer<Ledger>;

async fn note(tx: &mut Tx, cx: &Context, fact: Fact) -> HandlerResult {
    let words = cx.state().record(tx, cx.message(), fact).await?;
    let attempt =
        if cx.attempt() > 1 { format!(" on attempt {}", cx.attempt()) } else { String::new() };
    cx.state().narrate(cx.group(), cx.message(), words + &attempt);
    Ok(())
}

async fn alert(ledger: Ledger, letter: DeadLetter) {
    let words = ledger.record_dead(&letter).await.unwrap_or_else(|error| error.to_string());
    let reason = letter.failure().reason().escape_debug();
    ledger.narrate(letter.failure().group(), letter.message(), format_args!("{words}: {reason}"));
}

/// Once this returns, no event can be missed.
pub async fn start(bus: &Bus, ledger: &Ledger) -> ferrybus::Result<Vec<RunningConsumer>> {
    let inbox = Inbox::open(ledger.pool.clone()).await?;
    let service = |group: &str| {
        let alerted = ledger.clone();
        bus.consumer(group)
            .state(ledger.clone())
            .on_dead_letter(move |letter| alert(alerted.clone(), letter))
    };
    let services = [
        order::handlers(service("order"), &inbox),
        inventory::handlers(service("inventory"), &inbox),
        payment::handlers(service("payment"), &inbox),
        notification::handlers(service("notification"), &inbox),
        shipping::handlers(service("shipping"), &inbox),
    ];
    try_join_all(services.map(Consumer::start)).await
}
