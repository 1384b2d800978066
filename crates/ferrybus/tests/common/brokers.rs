//! The servers of `scripts/brokers`.

use std::process::Command;

/// What the script prints, if it succeeds.
pub fn brokers(arguments: &[&str]) -> Option<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers");
    let output = Command::new(script).args(arguments).output().expect("the script runs");
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn is_running(server: &str) -> bool {
    brokers(&["status", server]).is_some()
}

/// A test that calls this is marked `#[ignore = "needs SERVER"]`, and `scripts/test` runs it.
pub fn url_of(server: &str) -> String {
    assert!(is_running(server), "run `scripts/brokers up {server}` first");
    brokers(&["url", server]).expect("a URL")
}
