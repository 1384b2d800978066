//! The servers of `scripts/brokers`.

use std::process::Command;

/// What the script prints, if it succeeds.
pub fn brokers(arguments: &[&str]) -> Option<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers");
    let output = Command::new(script).args(arguments).output().expect("the script runs");
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The server's URL, if it is running. In CI it must be.
pub fn url_of(server: &str) -> Option<String> {
    let url = brokers(&["status", server]).and_then(|_| brokers(&["url", server]));
    if url.is_none() {
        assert!(std::env::var_os("CI").is_none(), "{server} is not running");
        eprintln!("skipped: {server} is not running");
    }
    url
}
