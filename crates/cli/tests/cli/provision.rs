use crate::{everywhere, sqlite};

#[test]
fn a_dry_run_prints_what_is_missing_and_creates_nothing() {
    for shell in everywhere() {
        let plan = shell.run("provision mail --group g --dry-run").ok();
        assert!(
            plan.contains("mail") && plan.lines().all(|line| line.starts_with("would create "))
        );
        assert_eq!(shell.run("provision mail --group g --dry-run").ok(), plan);
        assert_eq!(shell.folder.path().read_dir().unwrap().count(), 0);
        shell.run("provision mail --group g").ok();
        assert_eq!(shell.run("provision mail --group g --dry-run").ok(), "");
    }
}

#[test]
fn a_dry_run_names_a_bad_name() {
    sqlite().run("provision a--b --group g --dry-run").fails_with(&["a--b"]);
}

#[test]
fn status_counts_each_group() {
    let shell = crate::sqlite();
    shell.run("provision t --group g").ok();
    shell.feed("publish t", "a\nb\nc\n").ok();
    shell.run("consume t --group g --max 1 --exec exit 65").ok();
    let row: serde_json::Value = serde_json::from_str(&shell.run("status --json").ok()).unwrap();
    assert!(row["backlog"] == 2 && row["dead_letters"] == 1 && row["queue"] == "t/g", "{row}");
    shell.run("status t/g t/nobody").fails_with(&["t/nobody", "does not exist"]);
}

#[test]
fn completions_know_the_commands() {
    assert!(crate::sqlite().run("completions bash").ok().contains("replay"));
}

#[test]
fn retire_removes_a_type_that_the_group_has_recorded() {
    let shell = sqlite();
    let url = format!("sqlite://{}", shell.folder.path().join("ferrybus.db").display());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let consumer = ferrybus::connect(&url).await.unwrap().consumer("g");
        let consumer = consumer.on_raw(&ferrybus::Topic::unordered("t"), async |_, _| Ok(()));
        consumer.start().await.unwrap().stop().await.unwrap();
    });
    shell.run("retire t --group g --type *").ok();
    // The command's own consumer records nothing.
    shell.run("consume t --group g --idle-exit 100ms").ok();
    shell.run("retire t --group g --type *").fails_with(&["has not recorded"]);
    shell.run("retire t --group nobody --type *").fails_with(&["nobody"]);
}
