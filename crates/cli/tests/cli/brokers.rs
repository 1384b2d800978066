//! What the command prints and uses on one broker alone.

use std::process::Command;

use crate::{Shell, on};

/// Returns standard error, with every crate's log at this level.
fn log_of(shell: &Shell, level: &str, line: &str) -> String {
    let output = shell.command(line).env("RUST_LOG", level).output().expect("it runs");
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}");
    log
}

#[test]
#[ignore = "needs rabbitmq, kafka"]
fn a_dry_run_prints_each_resources_settings() {
    for (scheme, setting) in [("amqp", "x-overflow=reject-publish"), ("kafka", "retention.ms=-1")] {
        let shell = on(scheme);
        let plan = shell.run("provision t --group g --dry-run").ok();
        assert!(plan.lines().any(|it| it.contains("--dead") && it.contains(setting)), "{plan}");
    }
}

#[test]
#[ignore = "needs rabbitmq"]
fn a_healthy_run_on_rabbitmq_logs_no_error() {
    let shell = on("amqp");
    for topic in ["jobs", "orders --ordered"] {
        let name = topic.split(' ').next().unwrap();
        for line in [
            format!("provision {topic} --group g --dry-run"),
            format!("provision {topic} --group g"),
            format!("consume {topic} --group g --idle-exit 300ms"),
            format!("dlq list {name} --group g"),
            format!("status {name}/g"),
        ] {
            let log = log_of(&shell, "info", &line);
            assert!(!log.contains("ERROR") && !log.contains("WARN"), "{line}: {log}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs rabbitmq"]
fn a_backlog_of_large_messages_on_rabbitmq_takes_little_memory() {
    let shell = on("amqp");
    for topic in ["jobs", "orders --ordered"] {
        shell.run(&format!("provision {topic} --group g")).ok();
        shell
            .feed(&format!("publish {topic} --key k"), ("x".repeat(500_000) + "\n").repeat(600))
            .ok();
        let script = "cat >/dev/null; sleep 2; grep VmHWM /proc/$PPID/status";
        let peaks = shell.run(&format!("consume {topic} --group g --max 2 --exec {script}")).ok();
        let kilobytes: u32 = peaks.split_whitespace().nth_back(1).unwrap().parse().unwrap();
        assert!(kilobytes < 200_000, "{peaks}");
        shell.run(&format!("consume {topic} --group g --idle-exit 1s --exec true")).ok();
    }
}

#[test]
#[ignore = "needs kafka"]
fn records_that_kafka_deleted_unread_are_in_the_status_and_the_log() {
    let shell = on("kafka");
    shell.run("provision t --group g --partitions 1").ok();
    shell.feed("publish t", "x\n".repeat(10)).ok();
    shell.run("consume t --group g --max 2").ok();
    let (_, namespace) = shell.url.as_ref().unwrap().rsplit_once('=').unwrap();
    let expired = serde_json::json!({"version": 1, "partitions": [
        {"topic": format!("{namespace}--t"), "partition": 0, "offset": 8},
    ]});
    let file = shell.folder.path().join("expired.json");
    std::fs::write(&file, expired.to_string()).unwrap();
    let tool = "org.apache.kafka.tools.DeleteRecordsCommand";
    let mut deleting = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers"));
    deleting.args(["control", "kafka", tool, "--offset-json-file"]).arg(file);
    assert!(deleting.output().unwrap().status.success());

    assert!(shell.run("status t/g").ok().contains("6 lost"));
    let log = log_of(&shell, "warn", "consume t --group g --max 2");
    let has = |level, words| log.lines().any(|line| line.contains(level) && line.contains(words));
    assert!(has("ERROR", "lost 6 messages") && has("WARN", "Offset out of range"), "{log}");
    assert!(shell.run("status t/g --json").ok().contains("\"lost\":6"));
}
