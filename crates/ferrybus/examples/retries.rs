//! Three ways to fail, a hook for alerts, and a replay.

use std::time::Duration;

use ferrybus::{
    Context, DeadLetter, HandlerError, HandlerResult, Message, ResultExt, RetryPolicy, Topic,
};

const PAYOUTS: Topic = Topic::unordered("payouts");

async fn pay(message: Message, cx: Context) -> HandlerResult {
    let cents: u64 = String::from_utf8_lossy(message.body()).parse().permanent()?;
    match cx.attempt() {
        1 => return Err("the bank timed out".into()),
        2 => return Err(HandlerError::retry_after(Duration::from_millis(300), "rate limited")),
        attempt => println!("paid {cents} cents on attempt {attempt}"),
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ferrybus::Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let bank = bus
        .consumer("bank")
        .on_raw(&PAYOUTS, pay)
        .retry(RetryPolicy::new().attempts(5).backoff(Duration::from_millis(100)))
        .on_dead_letter(async |letter: DeadLetter| println!("alert: {}", letter.failure().reason()))
        .start()
        .await?;
    bus.publish_message(&PAYOUTS, Message::new("12,50")).await?;
    bank.idle_for(Duration::from_millis(200)).await;

    let dead_letters = bus.dead_letters("payouts", "bank");
    for letter in dead_letters.list().await? {
        dead_letters.replay_edited(&letter, letter.message().clone().with_payload("1250")).await?;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    bank.stop().await
}
