//! Short runs: the planted bugs on SQLite, and a fault on each server.

use std::process::Command;
use std::sync::Mutex;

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

fn survives(line: &str) {
    // Runs share one Toxiproxy, which the run that started it stops.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let (has_passed, report) = chaos(line);
    assert!(has_passed, "{report}");
}

#[test]
fn nothing_is_lost_or_reordered_on_sqlite() {
    survives("sqlite frozen_consumer");
    survives("sqlite rolling_upgrade");
}

#[test]
#[ignore = "needs kafka, toxiproxy"]
fn nothing_is_lost_or_reordered_on_kafka() {
    survives("kafka killed_consumer");
}

#[test]
#[ignore = "needs rabbitmq, toxiproxy"]
fn nothing_is_lost_or_reordered_on_rabbitmq() {
    survives("rabbitmq cut_connections");
}

#[test]
#[ignore = "needs postgres, toxiproxy"]
fn nothing_is_lost_or_reordered_on_postgres() {
    survives("postgres refused_dead_letters");
}

#[test]
#[ignore = "needs nats, toxiproxy"]
fn nothing_is_lost_or_reordered_on_nats() {
    survives("nats cut_connections");
}
