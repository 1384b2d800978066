use std::io::Read;
use std::sync::Mutex;

use ferrybus::{Context, Message, RetryPolicy};
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::{Cancelled, JOBS, Queued, roll_back};

#[tokio::test(start_paused = true)]
async fn counters_and_spans_tell_what_happened() {
    let (counters, log) =
        (PrometheusBuilder::new().build_recorder(), tempfile::NamedTempFile::new().unwrap());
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

    bus.publish_message(&JOBS, Message::new("waits")).await.unwrap();
    bus.counts("jobs", "watched").await.unwrap();
    let page = counters.handle().render();
    for (name, label, value) in [
        ("ferrybus_dead_letters", r#"error_type="transient""#, 1),
        ("ferrybus_dead_letters_waiting", "watched", 1),
        ("ferrybus_retries", "watched", 1),
        ("ferrybus_skipped", "watched", 1),
        ("ferrybus_in_flight", "watched", 0),
        ("ferrybus_consumer_lag", "watched", 1),
        ("messaging_client_consumed_messages", "receive", 3),
        ("messaging_client_sent_messages", "send", 3),
        ("messaging_client_operation_duration_count", "send", 3),
        ("messaging_process_duration_count", "transient", 2),
    ] {
        let is_it = |line: &str| {
            line.starts_with(&format!("{name}{{"))
                && line.contains(label)
                && line.ends_with(&format!("}} {value}"))
        };
        assert!(page.lines().any(is_it), "{name} is not {value} in {page}");
    }
    let mut text = String::new();
    log.as_file().read_to_string(&mut text).unwrap();
    let line = text.lines().rfind(|line| line.contains("inside the watched handler")).unwrap();
    for field in
        ["otel.name=process jobs", "group.name=\"watched\"", "message.id=\"one\"", "attempt=2"]
    {
        assert!(line.contains(field), "{field} is not in {line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_left_for_another_instance_is_counted() {
    let counters = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&counters);
    let bus = ferrybus::connect("memory://").await.unwrap();
    roll_back(&bus, "old").await.unwrap();
    let _running = bus.consumer("old").on(async |_: Queued, _| Ok(())).start().await.unwrap();
    bus.publish(&Cancelled(1)).await.unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    let page = counters.handle().render();
    let value = |name| page.lines().find(|line| line.starts_with(name))?.rsplit(' ').next();
    let values = ["ferrybus_deferred", "ferrybus_skipped", "ferrybus_retries"].map(value);
    assert_eq!(values, [Some("1"), Some("0"), Some("0")], "{page}");
}
