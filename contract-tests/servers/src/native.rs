//! Brokers that `scripts/brokers` runs.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::{Control, TestBroker};

struct Native {
    name: String,
    started_here: bool,
}

impl Native {
    /// Runs `scripts/brokers`, and returns what it printed.
    fn script(&self, action: &str) -> Result<String> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers");
        let output = Command::new(path).args([action, &self.name]).stdin(Stdio::null()).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "scripts/brokers {action} {}: {}",
            self.name,
            complaint.trim()
        );
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }
}

pub(super) fn start(name: &str) -> Result<TestBroker> {
    #[cfg(feature = "containers")]
    super::interrupt::yield_to_watchdog();
    let mut native = Native { name: name.to_owned(), started_here: false };
    native.started_here = native.script("status").is_err();
    let action = if native.started_here { "starting a" } else { "using the running" };
    eprintln!("{name}: {action} native server, through scripts/brokers");
    native.restart()?;
    Ok(TestBroker {
        name: name.to_owned(),
        url: native.script("url")?,
        server: native.script("version")?,
        launcher: "native",
        detour: (name == "kafka").then_some([19095, 19094]),
        control: Some(Box::new(native)),
    })
}

impl Control for Native {
    fn kill(&self) -> Result<()> {
        self.script("kill").map(drop)
    }

    fn restart(&self) -> Result<()> {
        self.script("up").map(drop)
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        if self.started_here
            && let Err(error) = self.script("down")
        {
            eprintln!("{error}");
        }
    }
}
