/// Ends when the process gets SIGTERM, which Kubernetes, Docker and systemd send, or Ctrl-C.
///
/// It listens from this call on, and from then on neither signal kills the process.
///
/// ```no_run
/// # async fn example(consumer: ferrybus::Consumer) -> ferrybus::Result<()> {
/// consumer.run_until(ferrybus::shutdown_signal()).await
/// # }
/// ```
///
/// # Panics
/// Outside a tokio runtime that has I/O enabled, as that of `#[tokio::main]` has.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt()), signal(SignalKind::terminate()))
    };
    #[cfg(windows)]
    let signals = (tokio::signal::windows::ctrl_c(), tokio::signal::windows::ctrl_shutdown());
    let (Ok(mut interrupt), Ok(mut terminate)) = signals else {
        panic!("cannot listen for signals: {signals:?}");
    };
    async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
