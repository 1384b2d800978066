//! The comparison runs and reports. No figure is judged here.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

fn compare(folder: &Path, arguments: &[&str], report: &str) -> Vec<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_compare"));
    command.args(arguments).args(["--runs", "1", "--percent", "1", "--out"]).arg(folder);
    let output = command.output().expect("it runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&std::fs::read(folder.join(report)).expect("a report")).expect("JSON")
}

#[test]
fn every_scenario_is_reported_and_a_later_run_replaces_only_its_own_rows() {
    let folder = tempfile::tempdir().unwrap();
    let first = compare(folder.path(), &["sqlite", "--full"], "bench.json");
    let count = |scenario: &str| first.iter().filter(|row| row["scenario"] == scenario).count();
    let scenarios = ["publish", "consume", "consume_batch", "latency", "slow_ordered", "retry_mix"];
    assert_eq!((scenarios.map(count), count("fanout")), ([9, 9, 2, 2, 3, 2], 2));
    assert!(first.iter().all(|row| row["msgs_per_sec"].as_f64() > Some(0.0) && row["runs"] == 1));
    let second = compare(folder.path(), &["sqlite", "fanout"], "bench.json");
    assert!(
        second.len() == first.len() && second[..27] == first[..27] && second[27..] != first[27..]
    );
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(read("bench.html").contains("slow_ordered"));
    assert_eq!(read("bench.svg").matches(">sqlite ").count(), 2);
}

#[test]
fn each_step_on_dead_letters_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    let rows = compare(folder.path(), &["sqlite", "--dead-letters"], "dead-letters.json");
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["step"])), ["list", "filter", "replay"]);
    assert!(
        rows.iter().all(|row| row["dead_letters"][1] == 1000 && row["growth"].as_f64() > Some(0.0))
    );
}
