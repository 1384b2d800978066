//! Two brokers that share one archive.

use crate::sqlite;

#[test]
fn each_broker_sees_and_gets_back_only_its_own_dead_letters() {
    let shell = sqlite();
    let on = |broker: &str, line: &str| shell.run(&format!("--broker sqlite://{broker} {line}"));
    for broker in ["live.db", "test.db", "third.db"] {
        on(broker, "provision t --group g").ok();
    }
    for broker in ["live.db", "test.db"] {
        shell.feed(&format!("publish t --broker sqlite://{broker}"), broker).ok();
        on(broker, "consume t --group g --max 1 --exec exit 65").ok();
        on(broker, "dlq archive t --group g --to sqlite://old.db").ok();
    }
    let archived = |broker: &str| {
        let letters =
            shell.dead_letters(&format!("--archive sqlite://old.db --broker sqlite://{broker}"));
        Vec::from_iter(letters.iter().map(|letter| letter["payload"].clone()))
    };
    assert_eq!([archived("live.db"), archived("test.db")], [["live.db"], ["test.db"]]);
    shell
        .run("dlq list t --group g --archive sqlite://old.db")
        .fails_with(&["live.db", "test.db", "choose"]);

    let (replay, discard) = (
        "dlq replay t --group g --archive sqlite://old.db --all --yes",
        "dlq discard t --group g --archive sqlite://old.db --all --yes",
    );
    on("live.db", replay).ok();
    for line in [replay, discard] {
        let ran = on("third.db", line);
        assert!(ran.err.contains("test.db") && ran.err.contains("broker_name"), "{}", ran.err);
    }
    let received = |broker| on(broker, "consume t --group g --idle-exit 200ms").ok();
    assert_eq!(["live.db", "test.db", "third.db"].map(received), ["live.db\n", "", ""]);
    assert_eq!([archived("live.db").len(), archived("test.db").len()], [0, 1]);

    // The broker has moved, and its URL says which one it was.
    let old_name =
        format!("sqlite://{}/test.db", shell.folder.path().canonicalize().unwrap().display());
    on(&format!("third.db?broker_name={old_name}"), replay).ok();
    assert_eq!(received("third.db"), "test.db\n");
}
