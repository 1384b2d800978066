//! Keeps the program out of the way while `testcontainers`' watchdog removes the containers.
//!
//! On Ctrl-C the watchdog stops the containers one by one, while the program runs on. It misses a
//! container that starts meanwhile, and panics if the program removes one first.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::TERM_SIGNALS;

/// The engine allows each container 10 seconds to stop.
const WATCHDOG_PATIENCE: Duration = Duration::from_secs(120);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Call this only once a container has started, since until then no watchdog ends the program.
pub(super) fn listen() -> Result<()> {
    static LISTENING: AtomicBool = AtomicBool::new(false);
    if !LISTENING.swap(true, Ordering::SeqCst) {
        for signal in TERM_SIGNALS {
            signal_hook::flag::register(*signal, INTERRUPTED.clone())?;
        }
    }
    Ok(())
}

/// After a signal, this never returns: it waits for the watchdog to end the program.
pub(super) fn yield_to_watchdog() {
    if INTERRUPTED.load(Ordering::SeqCst) {
        eprintln!("interrupted: waiting for the containers to be removed");
        std::thread::sleep(WATCHDOG_PATIENCE);
        eprintln!("some containers may be left; docs/testing.md says how to remove them");
        std::process::exit(130);
    }
}
