use std::collections::BTreeMap;
use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ferrybus::{Context, Message, RetryPolicy};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

use crate::{JOBS, Queued};

#[derive(Default)]
struct Counters(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Recorder for Counters {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(
            self.0.lock().expect("no panic").entry(key.name().to_owned()).or_default().clone(),
        )
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn counters_and_spans_tell_what_happened() {
    let (counters, log) = (Counters::default(), tempfile::NamedTempFile::new().unwrap());
    let _recording = metrics::set_default_local_recorder(&counters);
    // A global subscriber, since whether a span is wanted is cached for every thread.
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(Mutex::new(log.reopen().unwrap()))
        .init();

    let bus = ferrybus::connect("memory://").await.unwrap();
    let handler = async |_: Queued, _: Context| {
        tracing::info!("inside the watched handler");
        Err("down".into())
    };
    let running = bus
        .consumer("watched")
        .on(handler)
        .retry(RetryPolicy::new().attempts(2))
        .max_messages(1)
        .start()
        .await
        .unwrap();
    bus.publish_message(&JOBS, Message::new("{}").with_type("other")).await.unwrap();
    bus.publish_message(&JOBS, Message::from_event(&Queued(1)).unwrap().with_id("one"))
        .await
        .unwrap();
    running.stopped().await;

    let counts = counters
        .0
        .lock()
        .unwrap()
        .iter()
        .map(|(name, count)| format!("{name}={}", count.load(Ordering::SeqCst)))
        .collect::<Vec<_>>();
    let expected = "ferrybus.dead_letters=1 ferrybus.retries=1 ferrybus.skipped=1 \
                    messaging.client.consumed.messages=3 messaging.client.sent.messages=2";
    assert_eq!(counts.join(" "), expected);
    let mut text = String::new();
    log.as_file().read_to_string(&mut text).unwrap();
    let line = text.lines().rfind(|line| line.contains("inside the watched handler")).unwrap();
    for field in
        ["otel.name=process jobs", "group.name=\"watched\"", "message.id=\"one\"", "attempt=2"]
    {
        assert!(line.contains(field), "{field} is not in {line}");
    }
}
