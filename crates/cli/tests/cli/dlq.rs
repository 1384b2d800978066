use serde_json::json;

use crate::{Shell, everywhere, sqlite};

/// Group `g` fails `a` for good and `b` on each of two attempts. Group `other` handles both.
fn with_dead_letters(shell: Shell) -> Shell {
    shell.run("provision t --group g --ordered").ok();
    shell.run("provision t --group other --ordered").ok();
    shell
        .feed(
            "publish t --ordered --key-field k --type thing --header h=v",
            "{\"k\":\"a\"}\n{\"k\":\"b\"}\n",
        )
        .ok();
    let script = r#"printf 'no \033[31m%s' "$FERRYBUS_KEY" >&2; test "$FERRYBUS_KEY" = a && exit 65; exit 1"#;
    let ran = shell.run(&format!(
        "consume t --group g --ordered --attempts 2 --backoff 50ms --max 2 --exec {script}"
    ));
    assert!(ran.succeeded && !ran.err.contains('\x1b'), "{:?}", ran.err);
    shell.run("consume t --group other --ordered --max 2").ok();
    shell
}

#[test]
fn a_failure_is_listed_and_replayed_to_its_group_alone() {
    for shell in everywhere().into_iter().map(with_dead_letters) {
        let [b] = &shell.dead_letters("--kind transient")[..] else { panic!("not one") };
        assert_eq!(
            json!([b["key"], b["reason"], b["attempts"], b["payload"]]),
            json!(["b", "no \x1b[31mb", 2, "{\"k\":\"b\"}"])
        );
        let table = shell.run("dlq list t --group g").ok();
        assert!(table.lines().count() == 3 && !table.contains('\x1b'), "{table:?}");

        shell.run("dlq discard t --group g --key a --yes").ok();
        shell.run("dlq replay t --group g --all --yes").ok();
        let replayed = shell.run("consume t --group g --ordered --idle-exit 2s --exec echo $FERRYBUS_ID $FERRYBUS_ATTEMPT").ok();
        assert_eq!(replayed, format!("{} 1\n", b["message_id"].as_str().unwrap()));
        assert_eq!(shell.run("consume t --group other --ordered --idle-exit 1s").ok(), "");
        assert_eq!(shell.dead_letters("").len(), 0);
    }
}

#[test]
fn filters_select() {
    let shell = with_dead_letters(sqlite());
    let filters = [
        "--type thing",
        "--type x",
        "--contains mb",
        "--contains \"a\"",
        "--since 1h",
        "--until 1h",
        "--until 2020-01-01",
        "--since 2020-01-01T00:00:00+01:00",
    ];
    assert_eq!(filters.map(|filter| shell.dead_letters(filter).len()), [2, 0, 1, 1, 2, 0, 0, 2]);
}

#[test]
fn a_mistake_changes_nothing() {
    let shell = with_dead_letters(sqlite());
    let before = shell.dead_letters("");
    let id = before[0]["id"].as_str().unwrap();
    std::fs::write(shell.folder.path().join("broken.json"), "{\"k\":").unwrap();
    shell.run("dlq discard t --group g").fails_with(&["--all, --id or a filter"]);
    shell.run("dlq discard t --group g --all").fails_with(&["--yes", "2 dead letters"]);
    shell.run("dlq discard t --group g --key z --yes").fails_with(&["matches"]);
    shell
        .run(&format!("dlq discard t --group g --id {id} --id unknown"))
        .fails_with(&["\"unknown\""]);
    shell
        .run(&format!("dlq replay t --group g --id {id} --payload broken.json"))
        .fails_with(&["not valid JSON"]);
    shell.run("dlq list t --group typo").fails_with(&["`typo` does not exist"]);
    assert_eq!(shell.dead_letters(""), before);
}

#[test]
fn a_replay_can_carry_a_new_payload() {
    let shell = with_dead_letters(sqlite());
    std::fs::write(shell.folder.path().join("new.json"), "\u{feff}{\"k\":\"mended\"}\r\n").unwrap();
    shell
        .run(&format!(
            "dlq replay t --group g --id {} --payload new.json",
            shell.dead_letters("")[0]["id"].as_str().unwrap()
        ))
        .ok();
    assert_eq!(
        shell.run("consume t --group g --ordered --idle-exit 200ms").ok(),
        "{\"k\":\"mended\"}\n"
    );
}
