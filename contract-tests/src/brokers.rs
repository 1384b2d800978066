//! Starts the test brokers of this repository, for the suite and the benchmarks.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

/// Runs `scripts/brokers`, and gives what it printed.
pub fn script(action: &str, name: &str) -> Result<String> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/brokers");
    let output = Command::new(path).args([action, name]).stdin(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "scripts/brokers {action} {name}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// A running broker. Dropping it stops the broker, unless that was running before.
#[derive(Debug)]
#[non_exhaustive]
pub struct TestBroker {
    /// Its name in `scripts/brokers`.
    pub name: String,
    /// Its URL.
    pub url: String,
    /// The server and its version.
    pub server: String,
    started_here: bool,
}

impl TestBroker {
    /// Starts it if need be.
    pub fn start(name: &str) -> Result<Self> {
        let started_here = script("status", name).is_err();
        script("up", name)?;
        Ok(Self {
            name: name.to_owned(),
            url: script("url", name)?,
            server: script("version", name)?,
            started_here,
        })
    }
}

impl Drop for TestBroker {
    fn drop(&mut self) {
        if self.started_here
            && let Err(error) = script("down", &self.name)
        {
            eprintln!("{error}");
        }
    }
}
