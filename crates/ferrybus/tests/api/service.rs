//! Running several parts together.

use std::sync::Arc;
use std::time::Duration;

use ferrybus::{ErrorKind, Message, Topic};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{JOBS, Queued};

#[tokio::test(start_paused = true)]
async fn a_task_starts_after_the_consumers_and_stops_before_them() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let handled = Arc::new(Mutex::new(Vec::new()));
    let (seen, publisher) = (handled.clone(), bus.clone());
    let service = bus.service().task("web", async move |stop| {
        publisher.publish(&Queued(1)).await?;
        stop.await;
        publisher.publish(&Queued(2)).await?;
        sleep(Duration::from_secs(1)).await;
        Ok(())
    });
    let consumer = bus.consumer("g").on(async move |Queued(number), _| {
        sleep(Duration::from_secs(5)).await;
        seen.lock().push(number);
        Ok(())
    });
    service.with(consumer).run_until(sleep(Duration::from_secs(1))).await.unwrap();
    assert_eq!(*handled.lock(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn the_first_failure_stops_the_rest_and_is_reported() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let service = bus.service().with(bus.consumer("g").on(async |_: Queued, _| Ok(())));
    let service = service.task("second", async |stop| {
        stop.await;
        Err("too late".into())
    });
    let service = service.task("first", async |_| panic!("no port"));
    let error = service.run_until(std::future::pending::<()>()).await.unwrap_err();
    assert_eq!(error.to_string(), "task `first` failed: it panicked: no port");
    bus.publish(&Queued(1)).await.unwrap();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(bus.counts("jobs", "g").await.unwrap().backlog, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_part_that_cannot_start_stops_those_that_have_and_starts_no_task() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let good = bus.consumer("g").on(async |_: Queued, _| Ok(()));
    let bad = bus.consumer("bad name").on_raw(&Topic::unordered("t"), async |_, _| Ok(()));
    let publisher = bus.clone();
    let service =
        bus.service().task("web", async move |_| Ok(publisher.publish(&Queued(0)).await?));
    let error = service.with(good).with(bad).start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    bus.publish_message(&JOBS, Message::new("x")).await.unwrap();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(bus.counts("jobs", "g").await.unwrap(), ferrybus::Counts::new(1, 0));
}

#[cfg(unix)]
#[tokio::test]
async fn sigterm_and_ctrl_c_let_a_running_handler_finish() {
    for signal in ["-TERM", "-INT"] {
        let bus = ferrybus::connect("memory://").await.unwrap();
        bus.provision(&JOBS, "g").await.unwrap();
        bus.publish(&Queued(1)).await.unwrap();
        let consumer = bus.consumer("g").on(async move |_: Queued, _| {
            let (heard, pid) = (ferrybus::shutdown_signal(), std::process::id().to_string());
            tokio::process::Command::new("kill").args([signal, &pid]).status().await?;
            heard.await;
            sleep(Duration::from_millis(100)).await;
            Ok(())
        });
        bus.service().with(consumer).run().await.unwrap();
        assert_eq!(bus.counts("jobs", "g").await.unwrap(), ferrybus::Counts::new(0, 0));
    }
}
