//! Short runs: the planted bugs on SQLite, and a fault on each server in `FERRYBUS_TEST_URLS`.

use std::process::Command;

fn chaos(line: &str) -> (bool, String) {
    let folder = tempfile::tempdir().expect("a folder");
    let mut command = Command::new(env!("CARGO_BIN_EXE_chaos"));
    let output =
        command.args(line.split(' ')).arg("--short").arg("--out").arg(folder.path()).output();
    let output = output.expect("it runs");
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

#[test]
fn the_checker_finds_a_planted_loss_and_a_planted_reordering() {
    for (plant, finding) in
        [("loss --patience 15", " 1 lost, 0 reordered"), ("reordering", " 0 lost, 1 reordered")]
    {
        let (has_passed, report) = chaos(&format!("sqlite rolling_restart --plant {plant}"));
        assert!(!has_passed && report.contains(finding), "{report}");
    }
}

#[test]
fn nothing_is_lost_or_reordered() {
    let servers = std::env::var("FERRYBUS_TEST_URLS").unwrap_or_default();
    let runs = [
        ("kafka:", "kafka killed_consumer"),
        ("amqp:", "rabbitmq cut_connections"),
        ("postgres:", "postgres refused_dead_letters"),
        ("nats:", "nats cut_connections"),
        ("", "sqlite frozen_consumer"),
        ("", "sqlite rolling_upgrade"),
    ];
    for (_, line) in runs.iter().filter(|run| servers.contains(run.0)) {
        let (has_passed, report) = chaos(line);
        assert!(has_passed, "{report}");
    }
}
