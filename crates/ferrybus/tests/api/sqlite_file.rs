use ferrybus::{Context, ErrorKind, Filter, Message, Topic};
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::mpsc;

async fn database(sql: &'static str) -> (TempDir, String) {
    let folder = tempfile::tempdir().expect("a folder");
    let url = format!("sqlite://{}/bus.db", folder.path().display());
    let mut connection =
        SqliteConnection::connect(&format!("{url}?mode=rwc")).await.expect("a file");
    sqlx::raw_sql(sql).execute(&mut connection).await.expect("valid SQL");
    (folder, url)
}

#[tokio::test]
async fn schema_1_still_opens_whole() {
    let (_folder, url) = database(include_str!("../fixtures/sqlite-1.sql")).await;
    let bus = ferrybus::connect(&url).await.unwrap();
    let queue = bus.dead_letters("jobs", "workers");
    let letters = queue.list().await.unwrap();
    assert_eq!(
        (letters.len(), letters[0].message().body(), letters[0].failure().reason()),
        (1, &b"dead"[..], "refused")
    );
    queue.replay(&Filter::all()).await.unwrap();

    let archived = bus.dead_letters("orders", "payment").in_archive(&bus);
    let found = archived.select(&Filter::all().key(vec![0xff]).event_type("order.placed")).await;
    assert_eq!(found.unwrap().summary().count(), 1);

    let (seen, mut calls) = mpsc::unbounded_channel();
    let note = async |message: Message, cx: Context<mpsc::UnboundedSender<_>>| {
        let parts = [
            message.body(),
            message.key().ok_or("no key")?,
            message.headers().get("h").ok_or("no header")?,
        ];
        Ok(cx.state().send((String::from_utf8(parts.join(&b' '))?, cx.attempt()))?)
    };
    let consumer = bus.consumer("workers").state(seen).on_raw(&Topic::unordered("jobs"), note);
    consumer.max_messages(3).run_until(std::future::pending::<()>()).await.unwrap();
    let mut calls = Vec::from_iter(std::iter::from_fn(|| calls.try_recv().ok()));
    calls.sort();
    assert_eq!(
        calls,
        [("dead k v".to_owned(), 1), ("fresh k v".to_owned(), 1), ("retried k v".to_owned(), 2)]
    );
}

#[tokio::test]
async fn a_newer_schema_is_refused() {
    let (_folder, url) = database("CREATE TABLE ferrybus_schema (part, version); INSERT INTO ferrybus_schema VALUES ('broker', 99)").await;
    let error = ferrybus::connect(&url).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Format && error.to_string().contains("version 99"),
        "{error}"
    );
}

#[tokio::test]
async fn a_file_that_is_no_database_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "notes ".repeat(100)).unwrap();
    assert_eq!(
        ferrybus::connect(&format!("sqlite://{}", file.path().display())).await.unwrap_err().kind(),
        ErrorKind::Format
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "notes ".repeat(100));
}

#[tokio::test]
async fn a_file_restored_from_a_dump_gets_its_write_ahead_log_back() {
    let (_folder, url) = database("").await;
    ferrybus::connect(&url).await.unwrap().close().await;
    let mode = async |pragma: &'static str| {
        let mut connection = SqliteConnection::connect(&url).await.unwrap();
        sqlx::query_scalar::<_, String>(pragma).fetch_one(&mut connection).await.unwrap()
    };
    assert_eq!(mode("PRAGMA journal_mode = DELETE").await, "delete");
    let _bus = ferrybus::connect(&format!("{url}?provision=false")).await.unwrap();
    assert_eq!(mode("PRAGMA journal_mode").await, "wal");
}
