use crate::{Shell, sqlite};

async fn with_tables(rows: &'static str) -> Shell {
    let shell = sqlite();
    shell.run("migrate inbox --database sqlite://app.db").ok();
    shell.run("saga list --database sqlite://app.db").fails_with(&["no saga tables"]);
    shell.run("migrate --database sqlite://app.db").ok();
    let url = format!("sqlite://{}/app.db", shell.folder.path().display());
    let pool = ferrybus::database::connect(&url).await.expect("a database");
    ferrybus::sqlx::raw_sql(rows).execute(&pool).await.expect("rows");
    shell
}

#[tokio::test]
async fn a_parked_saga_is_listed_shown_and_resumed_once() {
    let shell = with_tables(include_str!("parked.sql")).await;
    let saga = |words: &str| shell.run(&format!("saga --database sqlite://app.db {words}"));
    assert_eq!(saga("list").ok().lines().count(), 2);
    assert!(saga("list trip --stuck").ok().ends_with("parked at `room`, failures: 2\n"));
    assert_eq!(saga("list other").ok() + &saga("list --status aborted").ok(), "");
    saga("list --status lost").fails_with(&["parked"]);
    assert_eq!(saga("diagram trip").ok(), "flowchart TD");
    saga("show trip none").fails_with(&["no instance"]);
    saga("resume trip fine").fails_with(&["not parked"]);
    saga("resume trip <b>parked</b> --as done").fails_with(&["--yes"]);
    saga("resume trip <b>parked</b> --as done --yes --operator ada").ok();
    saga("resume trip <b>parked</b>").fails_with(&["waiting for an orchestrator"]);
    for shown in [saga("show trip <b>parked</b>").ok(), saga("show trip <b>parked</b> --json").ok()]
    {
        assert!(shown.contains("as done, by ada") && !shown.contains('\x1b'), "{shown}");
        assert!(shown.contains(r#"{"cents":12345678901234567890123}"#), "{shown}");
    }
}

#[tokio::test]
async fn a_saga_is_cancelled_only_before_its_pivot() {
    let shell = with_tables(include_str!("running.sql")).await;
    let saga = |words: &str| shell.run(&format!("saga --database sqlite://app.db {words}"));
    saga("cancel trip early").fails_with(&["--yes"]);
    saga("cancel trip none --yes").fails_with(&["no instance"]);
    saga("cancel trip paying --yes").fails_with(&["too late"]);
    for _ in 0..2 {
        saga("cancel trip early --yes --operator ada").ok();
    }
    assert_eq!(saga("show trip early").ok().matches("by ada").count(), 1);
    assert!(!saga("show trip paying").ok().contains("cancelled"));
}

#[tokio::test]
async fn a_stream_is_shown_whole_with_its_data_as_stored() {
    let shell = with_tables(include_str!("parked.sql")).await;
    let show =
        |words: &str| shell.run(&format!("stream show account {words} --database sqlite://app.db"));
    for shown in [show("a").ok(), show("a --json").ok()] {
        assert_eq!(shown.matches(r#"{"cents":1.10}"#).count(), 501);
        assert!(!shown.contains('\x1b'));
    }
    show("b").fails_with(&["no events"]);
}
