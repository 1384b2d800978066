//! Covers the gaps in `testcontainers`' watchdog, which removes the containers on Ctrl-C.
//!
//! The watchdog stops them one by one, while the program runs on. It misses a container that
//! starts meanwhile, and panics if the program removes one first.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::TERM_SIGNALS;
use signal_hook::flag;
use testcontainers::bollard::query_parameters::{
    ListContainersOptionsBuilder, RemoveContainerOptionsBuilder,
};
use testcontainers::core::client::docker_client_instance;

use super::block_on;

/// Every container and network has this label, so that what a killed run leaves can be found.
pub(super) const LABEL: &str = "ferrybus.test";
/// The label's value tells this run's containers from those of another.
pub(super) static RUN: LazyLock<String> = LazyLock::new(|| format!("{:x}", fastrand::u64(..)));

/// The engine allows each container 10 seconds to stop.
const WATCHDOG_PATIENCE: Duration = Duration::from_secs(120);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// The watchdog comes with the first container. Without it, a signal must end the program at once.
static UNWATCHED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Starts a container, so that a signal during the start does not leave it running.
/// Its image must be present, because a signal may have to wait for `start` to return.
pub(super) fn guard<T>(start: impl FnOnce() -> Result<T>) -> Result<T> {
    static LISTENING: AtomicBool = AtomicBool::new(false);
    if !LISTENING.swap(true, SeqCst) {
        for signal in TERM_SIGNALS {
            flag::register_conditional_default(*signal, UNWATCHED.clone())?;
            flag::register(*signal, INTERRUPTED.clone())?;
        }
    }
    yield_to_watchdog();
    let was_unwatched = UNWATCHED.swap(false, SeqCst);
    let started = start();
    UNWATCHED.store(was_unwatched && started.is_err(), SeqCst);
    if INTERRUPTED.load(SeqCst) {
        remove_containers_and_exit();
    }
    started
}

/// After a signal, this never returns: it waits for the watchdog to end the program.
pub(super) fn yield_to_watchdog() {
    if INTERRUPTED.load(SeqCst) {
        eprintln!("interrupted: waiting for the containers to be removed");
        std::thread::sleep(WATCHDOG_PATIENCE);
        remove_containers_and_exit();
    }
}

fn remove_containers_and_exit() -> ! {
    let removed = block_on(async {
        let client = docker_client_instance().await?;
        let ours = HashMap::from([("label", vec![format!("{LABEL}={}", *RUN)])]);
        let ours = ListContainersOptionsBuilder::new().all(true).filters(&ours).build();
        for id in client.list_containers(Some(ours)).await?.into_iter().filter_map(|it| it.id) {
            let force = RemoveContainerOptionsBuilder::new().force(true).v(true).build();
            // The watchdog may have removed it first.
            let _ = client.remove_container(&id, Some(force)).await;
        }
        Ok(())
    });
    if let Err(error) = removed {
        eprintln!("containers with the label {LABEL} may be left: {error:#}");
    }
    std::process::exit(130)
}
