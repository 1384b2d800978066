//! Looking at groups, and pausing, rewinding and deleting them.

use std::process::Command;

use serde_json::{Value, json};

use crate::consume::with_messages;
use crate::{on, on_each, sqlite, wait_until};

#[test]
fn a_command_that_only_looks_creates_no_database() {
    let shell = sqlite();
    for line in [
        "status",
        "console --listen 127.0.0.1:0",
        "peek t --group g",
        "pause --group g",
        "delete t --yes",
        "retire t --group g --type x",
        "dlq groups",
        "dlq list t --group g",
    ] {
        shell
            .run(&format!("{line} --broker sqlite://typo.db"))
            .fails_with(&["no tables", "typo.db"]);
    }
    assert_eq!(shell.folder.path().read_dir().unwrap().count(), 0);

    shell.run("migrate --database sqlite://app.db").ok();
    let before = std::fs::read(shell.folder.path().join("app.db")).unwrap();
    shell.run("status --broker sqlite://app.db").fails_with(&["no tables"]);
    assert!(std::fs::read(shell.folder.path().join("app.db")).unwrap() == before);
}

#[test]
fn a_new_group_is_announced_and_an_old_one_is_not() {
    let shell = with_messages("");
    let typo = || shell.run("consume t --group typo --idle-exit 100ms").err;
    assert!(typo().contains("created group `typo` on topic `t`"));
    assert_eq!(typo(), "");
    assert!(shell.run("provision t --group new").err.contains("created group `new`"));
    assert!(!shell.run("provision t --group new").err.contains("created"));
}

#[test]
fn an_ordered_topic_is_used_peeked_at_and_deleted_with_no_flag() {
    on_each(|shell| {
        shell.run("provision t --group g --ordered --partitions 2").ok();
        shell.run("provision t --group other").ok();
        shell.feed("publish t --key k --type thing", "1\n2\n3\n").ok();
        shell.run("peek t --group typo").fails_with(&["typo"]);
        // Pub/Sub delivers no more of a key until what it has delivered is acknowledged.
        let is_pubsub = shell.url.as_ref().is_some_and(|url| url.starts_with("pubsub"));
        let front = if is_pubsub { "1\n" } else { "1\n2\n" };
        assert_eq!(shell.run("peek t --group g --max 2").ok(), front);
        let first: Value =
            serde_json::from_str(&shell.run("peek t --group g --max 1 --json").ok()).unwrap();
        assert_eq!(
            json!([first["key"], first["type"], first["payload"]]),
            json!(["k", "thing", "1"])
        );
        assert_eq!(shell.run("consume t --group g --max 3").ok(), "1\n2\n3\n");

        let labels = || {
            let rows = shell.run("status").ok();
            Vec::from_iter(
                rows.lines().skip(1).filter_map(|row| Some(row.split_once(' ')?.0.to_owned())),
            )
        };
        shell.run("delete t --group g").fails_with(&["add --yes", "t/g"]);
        assert_eq!(labels(), ["t/g", "t/other"]);
        shell.run("delete t --group g --yes").ok();
        assert_eq!(labels(), ["t/other"]);
        shell.run("delete t --yes").ok();
        assert_eq!(labels(), [""; 0]);
        shell.run("delete t --yes").fails_with(&["does not exist"]);
    });
}

#[test]
fn status_shows_the_age_the_instances_and_a_pause_which_holds_on_every_topic() {
    let shell = with_messages("");
    shell.run("provision u --group g").ok();
    shell.feed("publish t --header ce_id=1 --header ce_time=2020-01-01T00:00:00Z", "old").ok();
    shell.run("pause --group typo").fails_with(&["no group is named"]);
    shell.run("pause --group g").ok();
    let mut consumer = shell.command("consume t --group g --exec cat >handled").spawn().unwrap();
    wait_until(|| shell.status()["instances"] == 1);
    let status = shell.status();
    assert_eq!(
        json!([status["paused"], status["backlog"], status["oldest"]]),
        json!([true, 1, "2020-01-01T00:00:00.000Z"])
    );
    assert_eq!(shell.run("status").ok().matches("paused").count(), 2);
    shell.run("delete t --group g --yes").fails_with(&["is running", "nothing was deleted"]);
    assert_eq!(shell.read("handled"), "");

    shell.run("resume u --group g").ok();
    wait_until(|| shell.read("handled") == "old");
    Command::new("kill").arg(consumer.id().to_string()).status().unwrap();
    assert!(consumer.wait().unwrap().success());
    let status = shell.status();
    assert_eq!(
        json!([status["paused"], status["instances"], status["oldest"]]),
        json!([false, 0, null])
    );
}

#[test]
fn nothing_is_deleted_from_a_broker_that_someone_else_manages() {
    let shell = with_messages("1\n");
    let line = "delete t --yes --broker sqlite://ferrybus.db?provision=false";
    shell.run(line).fails_with(&["someone else manages"]);
    assert_eq!(shell.status()["backlog"], 1);
}

#[test]
fn a_queue_cannot_be_rewound() {
    with_messages("").run("rewind t --group g --to 1h").fails_with(&["only a log"]);
}

#[test]
#[ignore = "needs kafka"]
fn a_log_is_rewound_after_a_confirmation() {
    let shell = on("kafka");
    shell.run("provision t --group g --partitions 1").ok();
    shell.feed("publish t", "1\n2\n").ok();
    shell.run("consume t --group g --max 2").ok();
    shell.run("rewind t --group g --to 1h").fails_with(&["add --yes"]);
    shell.run("rewind t --group g --to 2999-01-01 --yes").fails_with(&["future"]);
    assert_eq!(shell.status()["backlog"], 0);
    shell.run("rewind t --group g --to 1h --yes").ok();
    assert_eq!(shell.run("consume t --group g --max 2").ok(), "1\n2\n");
}
