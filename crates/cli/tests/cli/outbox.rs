use std::time::{Duration, SystemTime};

use ferrybus::outbox::OutboxExt;
use ferrybus::schedule::{Cron, Schedules};
use ferrybus::{Message, Topic, sqlx};
use serde_json::Value;

use crate::sqlite;

#[tokio::test]
async fn printed_tables_are_relayed_from_and_a_refused_row_is_shown_and_dead_lettered() {
    let shell = sqlite();
    shell.run("outbox --database sqlite://app.db").fails_with(&["no database"]);
    let pool =
        ferrybus::database::connect(&format!("sqlite://{}/app.db", shell.folder.path().display()))
            .await
            .unwrap();
    shell.run("outbox --database sqlite://app.db").fails_with(&["no outbox"]);
    sqlx::raw_sql(sqlx::AssertSqlSafe(shell.run("migrate --print sqlite").ok()))
        .execute(&pool)
        .await
        .unwrap();
    assert_eq!(shell.run("migrate --database sqlite://app.db").ok().lines().count(), 7);
    shell.run("provision t --group g").ok();
    let mut tx = pool.begin().await.unwrap();
    for topic in [Topic::unordered("nobody"), Topic::unordered("t")] {
        tx.publish_message(&topic, Message::new("job")).await.unwrap();
    }
    tx.commit().await.unwrap();
    assert!(shell.run("outbox --database sqlite://app.db").ok().contains("NO RELAY"));

    let mut relay =
        tokio::process::Command::from(shell.command("relay --database sqlite://app.db"));
    let _relay = relay.kill_on_drop(true).spawn().unwrap();
    assert_eq!(shell.run("consume t --group g --max 1").ok(), "job\n");
    let refused = (0..1000).find_map(|_| {
        let listed = shell.run("outbox --database sqlite://app.db --json").ok();
        serde_json::from_str::<Value>(listed.lines().nth(1)?).ok()
    });
    assert!(refused.unwrap()["error"].as_str().unwrap().contains("no group"));
    shell.run("outbox discard 1 --database sqlite://app.db").fails_with(&["no dead row"]);
    assert_eq!(
        shell.run("outbox dead-letter 1 --database sqlite://app.db").ok(),
        "row 1 is dead\n"
    );
    assert!(shell.run("outbox --database sqlite://app.db").ok().contains("1 dead"));
    shell.run("outbox discard 1 --database sqlite://app.db").ok();
    assert!(shell.run("outbox --database sqlite://app.db").ok().contains("0 dead"));
}

#[tokio::test]
async fn schedules_are_listed_cancelled_and_moved_and_the_relay_fires_them() {
    let shell = sqlite();
    let schedule = |words: &str| shell.run(&format!("schedule --database sqlite://app.db {words}"));
    shell.run("migrate outbox --database sqlite://app.db").ok();
    schedule("list").fails_with(&["no schedule tables"]);
    let url = format!("sqlite://{}/app.db", shell.folder.path().display());
    let schedules =
        Schedules::open(ferrybus::database::connect(&url).await.unwrap()).await.unwrap();
    let (topic, hour) = (Topic::unordered("t"), Duration::from_secs(3600));
    let yearly = Cron::new("0 0 0 1 1 * 2100", "Europe/Berlin").unwrap();
    schedules.schedule_message("yearly\x1b", yearly, &topic, Message::new("y")).await.unwrap();
    for (key, due) in [("late", SystemTime::now() - hour), ("next", SystemTime::now() + hour)] {
        schedules.schedule_message(key, due, &topic, Message::new(key)).await.unwrap();
    }
    let listed = schedule("list").ok();
    assert!(listed.lines().count() == 3 && !listed.contains('\x1b'), "{listed}");
    assert!(
        listed.matches("OVERDUE").count() == 1 && listed.contains("in Europe/Berlin"),
        "{listed}"
    );
    let yearly: Value = serde_json::from_str(&schedule("list y --json").ok()).unwrap();
    assert_eq!(yearly["due"], "2099-12-31T23:00:00.000Z");
    assert_eq!(schedule("cancel late").ok(), "late is cancelled\n");
    schedule("cancel late").fails_with(&["fired already"]);
    schedule("move next tomorrow").fails_with(&["tomorrow"]);
    schedule("move next 2020-01-01T00:00:00+01:00").ok();

    shell.run("provision t --group g").ok();
    let mut relay =
        tokio::process::Command::from(shell.command("relay --database sqlite://app.db"));
    let _relay = relay.kill_on_drop(true).spawn().unwrap();
    assert_eq!(shell.run("consume t --group g --max 1").ok(), "next\n");
}
