//! What a broadcast consumer does when it cannot keep its promise.

use std::sync::Arc;
use std::time::Duration;

use ferrybus::{
    Bus, Consumer, Context, ErrorKind, Gap, HandlerError, Message, Result, RetryPolicy, Topic,
};
use parking_lot::Mutex;
use tokio::time::sleep;

const CHANGES: Topic = Topic::ordered("changes");
const MINUTE: Duration = Duration::from_secs(60);

type Seen = Arc<Mutex<Vec<String>>>;

/// Its handler does what the payload says.
fn cache(bus: &Bus, seen: &Seen) -> Consumer<Seen> {
    let handle = async |message: Message, cx: Context<Seen>| {
        let text = String::from_utf8_lossy(message.body()).into_owned();
        match &*text {
            "slow" => sleep(Duration::from_secs(10)).await,
            "flaky" if cx.attempt() == 1 => return Err("not yet".into()),
            "stuck" => return Err(HandlerError::retry_after(60 * MINUTE, "later")),
            "broken" => return Err(HandlerError::permanent("never")),
            _ => {}
        }
        cx.state().lock().push(text);
        Ok(())
    };
    bus.consumer("cache").broadcast().state(seen.clone()).on_raw(&CHANGES, handle)
}

fn noting_gaps(consumer: Consumer<Seen>, seen: &Seen) -> Consumer<Seen> {
    let seen = seen.clone();
    consumer.on_gap(async move |gap: Gap| {
        seen.lock().push(gap.to_string());
        Ok(())
    })
}

async fn publish(bus: &Bus, texts: &[&str]) -> Result<()> {
    for text in texts {
        bus.publish_message(&CHANGES, Message::new(text.to_string()).with_key("k")).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_place_and_a_final_failure_is_a_gap() -> Result<()> {
    let (bus, seen) = (ferrybus::connect("memory://").await?, Seen::default());
    let consumer = noting_gaps(cache(&bus, &seen), &seen).retry(RetryPolicy::new().attempts(2));
    let _running = consumer.start().await?;
    publish(&bus, &["flaky", "next"]).await?;
    sleep(MINUTE).await;
    assert_eq!(*seen.lock(), ["flaky", "next"]);
    publish(&bus, &["broken"]).await?;
    sleep(MINUTE).await;
    let gap =
        "may have missed messages of topic `changes`: a message failed for good, and was dropped";
    assert_eq!(seen.lock()[2..], [gap]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_falls_behind_drops_its_backlog_and_says_so() -> Result<()> {
    let (bus, seen) = (ferrybus::connect("memory://").await?, Seen::default());
    let _running = noting_gaps(cache(&bus, &seen), &seen).prefetch_bytes(8192).start().await?;
    publish(&bus, &["slow"]).await?;
    publish(&bus, &["filler"; 1000]).await?;
    publish(&bus, &["last"]).await?;
    sleep(MINUTE).await;
    let seen = seen.lock();
    assert!(seen.iter().any(|text| text.contains("see `prefetch_bytes`")), "{seen:?}");
    assert!(seen.len() < 200 && seen.contains(&"last".to_owned()), "{seen:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nothing_is_handled_until_the_gap_hook_has_succeeded() -> Result<()> {
    let (bus, seen) = (ferrybus::connect("memory://").await?, Seen::default());
    let calls = seen.clone();
    let reload = async move |_: Gap| {
        let mut calls = calls.lock();
        calls.push("reload".into());
        if calls.len() < 4 { Err("the database is down".into()) } else { Ok(()) }
    };
    let _running = cache(&bus, &seen).on_gap(reload).start().await?;
    publish(&bus, &["broken"]).await?;
    sleep(Duration::from_millis(20)).await;
    publish(&bus, &["next"]).await?;
    sleep(MINUTE).await;
    assert_eq!(*seen.lock(), ["reload", "reload", "reload", "reload", "next"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_message_from_before_a_gap_is_not_handled_after_its_hook() -> Result<()> {
    let (bus, seen) = (ferrybus::connect("memory://").await?, Seen::default());
    let _running = noting_gaps(cache(&bus, &seen), &seen).start().await?;
    bus.publish_message(&CHANGES, Message::new("slow").with_key("another")).await?;
    publish(&bus, &["broken"]).await?;
    sleep(MINUTE).await;
    let seen = seen.lock();
    assert!(seen.len() == 2 && seen[0] == "slow", "{seen:?}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_message_that_does_not_finish_is_dropped_so_that_a_gap_is_told() -> Result<()> {
    let (bus, seen) = (ferrybus::connect("memory://").await?, Seen::default());
    let _running = noting_gaps(cache(&bus, &seen), &seen).start().await?;
    bus.publish_message(&CHANGES, Message::new("stuck").with_key("another")).await?;
    publish(&bus, &["broken"]).await?;
    sleep(MINUTE).await;
    publish(&bus, &["next"]).await?;
    sleep(MINUTE).await;
    let seen = seen.lock();
    assert!(
        seen.len() == 2 && seen[0].contains("may have missed") && seen[1] == "next",
        "{seen:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_gap_hook_on_a_group_is_refused() -> Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    let consumer = bus.consumer("cache").on_raw(&CHANGES, async |_: Message, _| Ok(()));
    let error = consumer.on_gap(async |_| Ok(())).start().await.expect_err("it has no gaps");
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("broadcast"),
        "{error}"
    );
    Ok(())
}
