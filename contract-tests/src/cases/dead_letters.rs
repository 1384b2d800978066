//! Failures end in that group's dead letters.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use ferrybus::adapter::{Burial, DeadLetterStore, Subscription, async_trait};
use ferrybus::{Consumer, DeadLetter, Error, FailureRecord};

use super::handlers::{Placed, note};
use super::prelude::*;
use crate::intercept::Interceptor;

cases!("dead_letters":
    a_permanent_error_is_dead_lettered_at_once,
    an_undecodable_message_is_dead_lettered_at_once,
    the_record_tells_of_every_attempt,
    a_panic_is_retried_and_then_dead_lettered,
    a_timeout_is_retried_and_then_dead_lettered,
    the_record_stays_small_whatever_the_reason_and_the_attempts,
    the_source_stays_until_its_dead_letter_is_stored,
    a_dead_letter_that_is_put_twice_is_listed_once,
    a_message_that_is_buried_again_is_one_dead_letter,
    a_hook_hears_of_each_dead_letter,
);

/// Publishes one job, and returns its dead letter.
async fn bury_one(t: &Fixture, consumer: Consumer) -> Result<DeadLetter> {
    let running = consumer.start().await?;
    t.publish(&JOBS, &[Message::new("job").with_id("one")]).await?;
    t.dead_letters(&JOBS, GROUP, 1).await?;
    t.finish(running).await?;
    let mut letters = t.dead_letters(&JOBS, GROUP, 1).await?;
    ensure_eq!(
        (letters.len(), letters[0].message().id(), letters[0].message().body()),
        (1, Some("one"), &b"job"[..])
    );
    Ok(letters.remove(0))
}

fn summary(letter: &DeadLetter) -> (FailureKind, u32) {
    (letter.failure().kind(), letter.failure().attempts())
}

async fn a_permanent_error_is_dead_lettered_at_once(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let letter =
        bury_one(&t, t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.deciding(refuse))).await?;
    ensure_eq!(
        (summary(&letter), letter.failure().reason(), probe.seen().len()),
        ((FailureKind::Permanent, 1), "refused", 1)
    );
    Ok(())
}

async fn an_undecodable_message_is_dead_lettered_at_once(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&ORDERS, GROUP).await?.state(probe.clone()).on(note::<Placed>).start().await?;
    let deep = "[".repeat(100_000);
    let bad = [
        keyed("1", "no type"),
        keyed("1", "{broken").with_type("order.placed"),
        keyed("1", &deep).with_type("order.placed"),
    ];
    t.publish(&ORDERS, &bad).await?;
    t.bus.publish(&Placed { id: 1 }).await?;
    probe.count(1).await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 3).await?;
    ensure_eq!(Vec::from_iter(letters.iter().map(summary)), [(FailureKind::Undecodable, 1); 3]);
    ensure!(
        bad.iter().all(|sent| letters.iter().any(|letter| letter.message().body() == sent.body())),
        "a payload changed"
    );
    Ok(())
}

async fn the_record_tells_of_every_attempt(t: Fixture) -> Result<()> {
    let start = SystemTime::now() - millis(1);
    let handler = async |_, cx: Context| {
        sleep(millis(30)).await;
        Err(anyhow::anyhow!("cause {}", cx.attempt()).context("doing").into())
    };
    let letter = bury_one(&t, t.group(&JOBS, GROUP).await?.on_raw(&JOBS, handler)).await?;
    let record = letter.failure();
    ensure_eq!(
        (record.topic(), record.group(), record.reason()),
        ("jobs", GROUP, "doing: cause 3")
    );
    ensure_eq!(summary(&letter), (FailureKind::Transient, 3));
    ensure_eq!(
        Vec::from_iter(record.history().iter().map(|attempt| attempt.reason())),
        [1, 2, 3].map(|n| format!("doing: cause {n}"))
    );
    ensure!(record.history().iter().all(|attempt| attempt.duration() >= millis(30)), "{record:?}");
    ensure!(
        [start, record.first_failed_at() + millis(60), record.last_failed_at(), SystemTime::now()]
            .is_sorted(),
        "{record:?}"
    );
    Ok(())
}

async fn a_panic_is_retried_and_then_dead_lettered(t: Fixture) -> Result<()> {
    // This panics without printing.
    let handler = async |_, _| std::panic::resume_unwind(Box::new("out of range"));
    let letter =
        bury_one(&t, t.group(&JOBS, GROUP).await?.concurrency(1).on_raw(&JOBS, handler)).await?;
    ensure_eq!(summary(&letter), (FailureKind::Panic, 3));
    ensure!(letter.failure().reason().contains("out of range"), "{letter:?}");
    Ok(())
}

async fn a_timeout_is_retried_and_then_dead_lettered(t: Fixture) -> Result<()> {
    let consumer = t.group(&JOBS, GROUP).await?.handler_timeout(millis(50));
    let letter = bury_one(&t, consumer.on_raw(&JOBS, |_, _| std::future::pending())).await?;
    ensure_eq!(summary(&letter), (FailureKind::Timeout, 3));
    Ok(())
}

async fn the_record_stays_small_whatever_the_reason_and_the_attempts(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let consumer = t.group(&JOBS, GROUP).await?.retry(QUICK.attempts(40).backoff(Duration::ZERO));
    let letter =
        bury_one(&t, consumer.on_raw(&JOBS, probe.deciding(|_| Err("é\n".repeat(350_000).into()))))
            .await?;
    ensure_eq!(summary(&letter), (FailureKind::Transient, 40));
    ensure!(
        letter.failure().reason().starts_with("é\né")
            && letter.failure().reason().len() < FailureRecord::MAX_BYTES
    );
    ensure!(
        probe.seen().iter().all(|call| call.message == *letter.message()),
        "the message changed from hop to hop"
    );
    Ok(())
}

#[derive(Default)]
struct Refusing(AtomicUsize);

#[async_trait]
impl Interceptor for Refusing {
    async fn bury(&self, _: &dyn Subscription, batch: &[Burial]) -> Vec<ferrybus::Result<()>> {
        self.0.fetch_add(1, Ordering::SeqCst);
        vec![Err(Error::new(ErrorKind::Unavailable, "as planned")); batch.len()]
    }
}

async fn the_source_stays_until_its_dead_letter_is_stored(t: Fixture) -> Result<()> {
    let (healthy, probe, fault) =
        (t.group(&ORDERS, GROUP).await?, t.probe(), Arc::new(Refusing::default()));
    let decide = |call: &Sighting| if call.text == "bad" { refuse(call) } else { Ok(()) };
    t.publish(&ORDERS, &[keyed("a", "bad"), keyed("a", "behind"), keyed("b", "beside")]).await?;
    let bus = t.intercepted(fault.clone()).await?;
    let running = bus.consumer(GROUP).on_raw(&ORDERS, probe.deciding(decide)).start().await?;
    probe.text("beside").await?;
    t.eventually("more tries", async || Ok((fault.0.load(Ordering::SeqCst) >= 3).then_some(())))
        .await?;
    ensure!(bus.health().await.to_string().contains("cannot store dead letters"));
    running.stop().await?;
    probe.check_once_each(&["bad", "beside"].map(Message::new))?;
    let _running = healthy.on_raw(&ORDERS, probe.deciding(decide)).start().await?;
    probe.text("behind").await?;
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 1).await?[0].message().body(), b"bad");
    Ok(())
}

async fn a_dead_letter_that_is_put_twice_is_listed_once(t: Fixture) -> Result<()> {
    let letters = [crate::fixture::dead_letter(&JOBS, Message::new("job"))];
    drop(t.group(&JOBS, GROUP).await?);
    t.put(&JOBS, &letters).await?;
    t.put(&JOBS, &letters).await?;
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 1).await?, letters);
    ensure_eq!(t.bus.dead_letters(JOBS.name(), GROUP).discard(&Filter::all()).await?, 1);
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 0).await?, []);
    Ok(())
}

/// Stores each dead letter and leaves its delivery unfinished, as a crash between the two would.
struct HalfBurying(Arc<dyn DeadLetterStore>);

#[async_trait]
impl Interceptor for HalfBurying {
    async fn bury(&self, _: &dyn Subscription, batch: &[Burial]) -> Vec<ferrybus::Result<()>> {
        self.0.put(&Vec::from_iter(batch.iter().map(|burial| burial.letter.clone()))).await
    }
}

async fn a_message_that_is_buried_again_is_one_dead_letter(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &[Message::new("job")]).await?;
    let (adapter, probe) = (t.adapter().await?, t.probe());
    let crashing = Arc::new(HalfBurying(adapter.dead_letters(JOBS.name(), GROUP).await?));
    let handler = async |_, cx: Context<Probe>| {
        cx.state().push(Sighting::new(&Message::new(format!("{:?}", cx.position())), 0));
        Err(HandlerError::permanent("refused"))
    };
    for (round, bus) in [t.intercepted(crashing).await?, t.bus.clone()].iter().enumerate() {
        let running =
            bus.consumer(GROUP).state(probe.clone()).on_raw(&JOBS, handler).start().await?;
        let position = probe.count(round + 1).await?.remove(0).text;
        ensure!(
            position != "None",
            Needs("Delivery::position", "the broker gives a message no lasting position")
        );
        t.finish(running).await?;
    }
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 1).await?.len(), 1);
    let after = t.probe();
    t.finish(t.bus.consumer(GROUP).on_raw(&JOBS, after.accepting()).start().await?).await?;
    after.check_once_each(&[])
}

async fn a_hook_hears_of_each_dead_letter(t: Fixture) -> Result<()> {
    let (heard, calls) = (t.probe(), t.probe());
    let hearing = heard.clone();
    let hook = move |letter: DeadLetter| {
        hearing.push(Sighting::new(&Message::new(letter.id().to_owned()), 0));
        async { std::panic::resume_unwind(Box::new("a broken hook changes nothing")) }
    };
    let _running = t
        .group(&JOBS, GROUP)
        .await?
        .on_dead_letter(hook)
        .on_raw(&JOBS, calls.deciding(refuse))
        .start()
        .await?;
    t.publish(&JOBS, &numbered(5, 1)).await?;
    heard.count(5).await?;
    let letters = t.dead_letters(&JOBS, GROUP, 5).await?;
    heard.check_once_each(&Vec::from_iter(
        letters.iter().map(|letter| Message::new(letter.id().to_owned())),
    ))
}
