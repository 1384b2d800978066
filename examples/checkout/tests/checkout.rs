//! The example, run as a user runs it: on SQLite, and on the brokers in `FERRYBUS_TEST_URLS`.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const EXPECTED: &str = r#"{"orders":200,"confirmed":50,"out_of_stock":50,"payment_declined":25,"dead_lettered":75,"charged":"50007.525"}"#;

fn command(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_checkout"));
    command.current_dir(folder).env_remove("FERRYBUS_URL").args(arguments);
    command
}

fn checkout(folder: &Path, arguments: &[&str]) -> Output {
    command(folder, arguments).output().expect("it runs")
}

fn order(id: usize, customer: Value, lines: &[(i64, &str)]) -> String {
    let items = lines
        .iter()
        .map(|(quantity, price)| json!({ "sku": "A1", "quantity": quantity, "unit_price": price }));
    json!({ "order_id": id.to_string(), "customer_id": customer, "country": "France", "items": Value::from_iter(items) }).to_string()
}

/// Orders on both sides of each rule, and some that break two.
fn orders(rounds: usize) -> Vec<String> {
    let kinds: [(Value, &[(i64, &str)]); 8] = [
        (json!("1"), &[(500, "4.00")]),
        (json!("1"), &[(3, "0.10"), (1, "0.001"), (1, "0")]),
        (json!("1"), &[(500, "4.00"), (1, "0.01")]),
        (json!("1"), &[(501, "0.01")]),
        (json!("1"), &[(501, "100")]),
        (json!("1"), &[(501, "1"), (0, "1")]),
        (json!("1"), &[(-1, "1")]),
        (Value::Null, &[(1, "1")]),
    ];
    kinds
        .iter()
        .cycle()
        .take(rounds * kinds.len())
        .enumerate()
        .map(|(id, (customer, lines))| order(id, customer.clone(), lines))
        .collect()
}

#[test]
fn the_figures_are_exact_on_every_broker_and_on_a_second_run() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("orders.jsonl"),
        format!("\u{feff}{}", orders(25).join("\r\n\r\n")),
    )
    .unwrap();
    let namespace = folder.path().file_name().unwrap().to_string_lossy().replace('.', "");
    for url in ["sqlite://bus.db"]
        .into_iter()
        .chain(std::env::var("FERRYBUS_TEST_URLS").unwrap_or_default().split_whitespace())
    {
        let url =
            format!("{url}{}namespace={namespace}", if url.contains('?') { '&' } else { '?' });
        for _ in 0..2 {
            let output =
                checkout(folder.path(), &["--broker", &url, "--orders", "orders.jsonl", "--json"]);
            assert_eq!(
                String::from_utf8_lossy(&output.stdout).trim(),
                EXPECTED,
                "{url}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
}

#[test]
fn with_no_arguments_it_shows_a_retry_and_a_dead_letter() {
    let folder = tempfile::tempdir().unwrap();
    let story = String::from_utf8(checkout(folder.path(), &[]).stdout).unwrap();
    for part in [
        "RETRY",
        "on attempt 2",
        "DEAD LETTER: the order has no customer",
        "Charged 50.24.",
        "dlq list",
        "dlq replay",
    ] {
        assert!(story.contains(part), "{part:?} is not in:\n{story}");
    }
}

#[test]
fn a_bad_line_is_named_before_any_order_starts() {
    let folder = tempfile::tempdir().unwrap();
    let good = order(1, json!("1"), &[(1, "1")]);
    for (bad, cause) in [
        ("{\"order_id\":", "EOF"),
        (&good, "line 1 too"),
        (&order(2, json!("1"), &[(1, "3,39")]), "3,39"),
    ] {
        std::fs::write(folder.path().join("orders.jsonl"), format!("{good}\n\n{bad}\n")).unwrap();
        let output = checkout(folder.path(), &["--orders", "orders.jsonl"]);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && error.contains("line 3") && error.contains(cause),
            "{error}"
        );
        assert!(!folder.path().join("ferrybus.db").exists());
    }
}

#[tokio::test]
async fn a_run_that_is_killed_resumes_with_exact_figures() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("orders.jsonl"), orders(25).join("\n")).unwrap();
    let database = format!("sqlite://{}/shop.db", folder.path().display());
    let pool = ferrybus::database::connect(&database).await.unwrap();
    let arguments = [
        "--broker",
        "sqlite://bus.db?lease=2s",
        "--database",
        &database,
        "--orders",
        "orders.jsonl",
        "--json",
    ];
    // There are 725 facts in all.
    for facts in [30, 150, 300] {
        let mut run = command(folder.path(), &arguments).spawn().unwrap();
        let count =
            || ferrybus::sqlx::query_scalar("SELECT count(*) FROM checkout_facts").fetch_one(&pool);
        while count().await.unwrap_or(0_i64) < facts {
            assert!(run.try_wait().unwrap().is_none(), "it ended by itself");
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        run.kill().and_then(|()| run.wait()).unwrap();
    }
    let output = checkout(folder.path(), &arguments);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).trim(),
        EXPECTED,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn an_order_that_is_posted_twice_is_charged_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = command(folder.path(), &["--listen", "127.0.0.1:0", "--json"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
    let (url, body) = (lines.next().unwrap().unwrap(), order(1, json!("1"), &[(2, "3.39")]));
    let answers = [(); 2].map(|()| {
        let mut stream = std::net::TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
        let headers = "Host: shop\r\nConnection: close\r\nContent-Type: application/json\r\nX-Client: a\r\nIdempotency-Key: k";
        write!(stream, "POST /orders HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        (answer.starts_with("HTTP/1.1 202"), answer.contains("idempotent-replayed"))
    });
    Command::new("kill").args(["-s", "INT", &run.id().to_string()]).status().unwrap();
    let summary = lines.next().unwrap().unwrap();
    assert!(run.wait().unwrap().success() && summary.contains(r#""charged":"6.78""#), "{summary}");
    assert_eq!(answers, [(true, false), (true, true)]);
}
