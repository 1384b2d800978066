//! A native server's own command-line tool, for what its protocol cannot do.

use anyhow::{Result, ensure};
use tokio::process::Command;

/// Returns what the tool printed.
pub async fn control(broker: &str, words: &[&str]) -> Result<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/brokers");
    let output = Command::new(script).args(["control", broker]).args(words).output().await?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{words:?}: {said}");
    Ok(said)
}
