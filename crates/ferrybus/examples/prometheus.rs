//! Serves Prometheus metrics at `/metrics`, and a readiness probe at `/ready`.

use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use ferrybus::{BoxError, Context, Message, Topic};
use metrics_exporter_prometheus::PrometheusBuilder;

const JOBS: Topic = Topic::unordered("jobs");

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // The recorder must be there before the first publish or consumer.
    let recorder =
        PrometheusBuilder::new().set_buckets(&[0.001, 0.01, 0.1, 1.0, 10.0])?.install_recorder()?;
    let bus = ferrybus::connect("memory://").await?;
    let work = async |_: Message, _: Context| {
        if fastrand::bool() { Ok(()) } else { Err("unlucky".into()) }
    };
    let _workers = bus.consumer("workers").on_raw(&JOBS, work).start().await?;

    let (probed, rendered) = (bus.clone(), recorder.clone());
    let ready = async move || {
        let health = probed.health().await;
        (
            if health.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
            health.to_string(),
        )
    };
    let app = Router::new()
        .route("/ready", get(ready))
        .route("/metrics", get(async move || rendered.render()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:9464").await?;
    println!("http://{}/metrics", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    loop {
        bus.publish_message(&JOBS, Message::new("job")).await?;
        // This sets the gauges that only the broker knows. Every minute is enough for a real one.
        if let Err(error) = bus.counts(JOBS.name(), "workers").await {
            eprintln!("{error}");
        }
        recorder.run_upkeep();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
