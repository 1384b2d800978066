//! The example, run as a user runs it: on SQLite, and on the brokers in `FERRYBUS_TEST_URLS`.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::SystemTime;

use ferrybus::saga::{Sagas, Status};
use ferrybus::sqlx::{self, AssertSqlSafe};
use serde_json::{Value, json};

const TOTALS_OF_5_ROUNDS: &str = r#"{"orders":40,"confirmed":10,"out_of_stock":10,"payment_declined":5,"dead_lettered":15,"charged":"10001.505"}"#;
const TOTALS_OF_25_ROUNDS: &str = r#"{"orders":200,"confirmed":50,"out_of_stock":50,"payment_declined":25,"dead_lettered":75,"charged":"50007.525"}"#;

const MODES: [&str; 2] = ["choreography", "orchestration"];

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

fn assert_exact_in_one_mode_and_then_the_other(url: &str) {
    let folder = tempfile::tempdir().expect("a folder");
    let untidy = format!("\u{feff}{}", orders(5).join("\r\n\r\n"));
    std::fs::write(folder.path().join("orders.jsonl"), untidy).expect("a file");
    let namespace = folder.path().file_name().expect("a name").to_string_lossy().replace('.', "");
    let url = format!("{url}{}namespace={namespace}", if url.contains('?') { '&' } else { '?' });
    for mode in MODES {
        let output = checkout(
            folder.path(),
            &["--mode", mode, "--broker", &url, "--orders", "orders.jsonl", "--json"],
        );
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).trim(),
            TOTALS_OF_5_ROUNDS,
            "{url}, {mode}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

#[test]
fn the_figures_are_exact_on_every_broker_in_one_mode_and_then_the_other() {
    let servers = std::env::var("FERRYBUS_TEST_URLS").unwrap_or_default();
    std::thread::scope(|scope| {
        for url in servers.split_whitespace().chain(["sqlite://bus.db"]) {
            scope.spawn(move || assert_exact_in_one_mode_and_then_the_other(url));
        }
    });
}

#[test]
fn with_no_arguments_it_shows_a_retry_and_a_dead_letter() {
    for arguments in [&[][..], &["--mode", "orchestration"]] {
        let folder = tempfile::tempdir().unwrap();
        let story = String::from_utf8(checkout(folder.path(), arguments).stdout).unwrap();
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
    for (mode, other_mode) in [(MODES[0], MODES[1]), (MODES[1], MODES[0])] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("orders.jsonl"), orders(25).join("\n")).unwrap();
        let database = format!("sqlite://{}/shop.db", folder.path().display());
        let pool = ferrybus::database::connect(&database).await.unwrap();
        let arguments = [
            "--mode",
            mode,
            "--broker",
            "sqlite://bus.db?lease=2s",
            "--database",
            &database,
            "--orders",
            "orders.jsonl",
            "--json",
        ];
        let count = |sql| ferrybus::sqlx::query_scalar::<_, i64>(sql).fetch_one(&pool);
        // There are 825 facts in all.
        for facts in [30, 150, 400] {
            let mut run = command(folder.path(), &arguments).spawn().unwrap();
            while count("SELECT count(*) FROM checkout_facts").await.unwrap_or(0) < facts {
                assert!(run.try_wait().unwrap().is_none(), "it ended by itself");
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            run.kill().and_then(|()| run.wait()).unwrap();
        }
        let refusal =
            checkout(folder.path(), &["--mode", other_mode, "--database", &database]).stderr;
        assert!(String::from_utf8_lossy(&refusal).contains(mode));
        let output = checkout(folder.path(), &arguments);
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).trim(),
            TOTALS_OF_25_ROUNDS,
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let agreeing = "SELECT sum(lines) FROM order_summaries JOIN order_details USING (order_id, status) WHERE status <> 'open'";
        assert_eq!(count(agreeing).await.unwrap(), 200);
        assert_eq!(count("SELECT count(*) FROM order_lines").await.unwrap(), 200);
    }
}

/// A checkout that serves HTTP.
struct Site {
    run: std::process::Child,
    lines: std::io::Lines<BufReader<std::process::ChildStdout>>,
    address: String,
}

impl Site {
    fn start(folder: &Path, arguments: &[&str]) -> Self {
        let mut command = command(folder, arguments);
        command.args(["--listen", "127.0.0.1:0", "--json"]).stdout(Stdio::piped());
        let mut run = command.spawn().expect("it starts");
        let mut lines = BufReader::new(run.stdout.take().expect("a pipe")).lines();
        let url = lines.next().expect("a line").expect("a URL");
        Self { run, lines, address: url.split('/').nth(2).expect("an address").to_owned() }
    }

    fn ask(&self, request: &str, body: &str) -> String {
        let mut stream = std::net::TcpStream::connect(&self.address).expect("a connection");
        let headers = "Host: shop\r\nConnection: close\r\nContent-Type: application/json\r\nX-Client: a\r\nIdempotency-Key: k";
        let mut answer = String::new();
        write!(
            stream,
            "{request} HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .and_then(|()| stream.read_to_string(&mut answer))
        .expect("an answer");
        answer
    }

    /// Returns the totals.
    fn stop(mut self) -> String {
        Command::new("kill")
            .args(["-s", "INT", &self.run.id().to_string()])
            .status()
            .expect("a signal");
        let summary = self.lines.next().expect("a line").expect("the totals");
        assert!(self.run.wait().expect("an end").success());
        summary
    }
}

#[test]
fn an_order_that_is_posted_twice_is_charged_once() {
    let folder = tempfile::tempdir().unwrap();
    let site = Site::start(folder.path(), &[]);
    let answers = [(); 2].map(|()| {
        let answer = site.ask("POST /orders", &order(1, json!("1"), &[(2, "3.39")]));
        (answer.starts_with("HTTP/1.1 202"), answer.contains("idempotent-replayed"))
    });
    assert!(site.stop().contains(r#""charged":"6.78""#));
    assert_eq!(answers, [(true, false), (true, true)]);
}

#[tokio::test]
async fn an_order_can_be_withdrawn_until_its_payment_and_else_ends_with_its_delivery() {
    let folder = tempfile::tempdir().unwrap();
    let database = format!("sqlite://{}/shop.db", folder.path().display());
    let start = |seconds| {
        let arguments = ["--mode", MODES[1], "--database", &database, "--cooling-off", seconds];
        Site::start(folder.path(), &arguments)
    };
    let site = start("60");
    let sagas = Sagas::open(ferrybus::database::connect(&database).await.unwrap()).await.unwrap();
    let reaches = async |id, (status, step)| {
        for _ in 0..3000 {
            match sagas.get("checkout", id).await {
                Ok(found) if (found.status, &*found.step) == (status, step) => return found,
                _ => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
            }
        }
        panic!("order {id} did not get to {status:?} {step}");
    };
    let status_of =
        |site: &Site, id| site.ask(&format!("DELETE /orders/{id}"), "")[9..12].to_owned();
    site.ask("POST /orders", &order(1, json!("1"), &[(2, "3.39")]));
    reaches("1", (Status::Running, "cool off")).await;
    assert_eq!([status_of(&site, 1), status_of(&site, 2)], ["202", "404"]);
    // The totals come only if no cancelled order holds stock.
    assert!(site.stop().contains(r#""withdrawn":1,"dead_lettered":0,"charged":"0.00""#));

    std::fs::write(folder.path().join("orders.jsonl"), order(2, json!("1"), &[(1, "5")])).unwrap();
    let arguments = ["--mode", MODES[1], "--database", &database, "--orders", "orders.jsonl"];
    assert!(checkout(folder.path(), &arguments).status.success());
    let history = sagas.history(&reaches("2", (Status::Completed, "")).await).await.unwrap();
    let ending = Vec::from_iter(history.iter().rev().take(3).map(|it| (&*it.step, &*it.what)));
    assert_eq!(
        ending,
        [("", "completed"), ("await delivery", "received"), ("await delivery", "waiting")]
    );
    let site = start("0");
    assert_eq!(status_of(&site, 2), "409");
    assert!(site.stop().contains(r#""charged":"5.00""#));
}

#[test]
fn orders_and_their_lines_come_in_pages() {
    let folder = tempfile::tempdir().unwrap();
    let mut lines = orders(12);
    let mut long: Value = serde_json::from_str(&order(999, json!("1"), &[(1, "1"); 70])).unwrap();
    long["taken_out"] = json!(["A1"]);
    lines.push(long.to_string());
    std::fs::write(folder.path().join("orders.jsonl"), lines.join("\n")).unwrap();
    checkout(folder.path(), &["--database", "sqlite://shop.db", "--orders", "orders.jsonl"]);
    let site = Site::start(folder.path(), &["--database", "sqlite://shop.db"]);
    let get = |path: &str| -> Value {
        serde_json::from_str(site.ask(&format!("GET {path}"), "").split_once("\r\n\r\n").unwrap().1)
            .unwrap()
    };
    let (first, long) = (get("/orders"), get("/orders/999"));
    let rest = get(&format!("/orders?after={}", first["next"].as_str().unwrap()));
    let long_rest = get(&format!("/orders/999?after={}", long["next"]));
    let is_missing = site.ask("GET /orders/none", "").starts_with("HTTP/1.1 404");
    site.stop();
    let sizes = [&first["orders"], &rest["orders"], &long["items"], &long_rest["items"]];
    assert_eq!(sizes.map(|rows| rows.as_array().unwrap().len()), [50, 11, 50, 19]);
    assert!(is_missing && rest["next"].is_null());
    assert_eq!(
        rest["orders"][10],
        json!({"order_id": "999", "customer_id": "1", "status": "confirmed", "lines": 69, "charged": "69"})
    );
}

/// Returns a dump, and SQL to run after it, with which the kill seems to have happened today.
/// Otherwise its sagas would be overdue, and its messages older than the inbox's memory.
fn killed_today(mode: &str, dialect: &str) -> String {
    let dump =
        std::fs::read_to_string(format!("tests/fixtures/{mode}-{dialect}-1.sql")).expect("a dump");
    let (day, now) = ("2026-12-30T", SystemTime::now());
    let age = now.duration_since(humantime::parse_rfc3339("2026-12-30T00:00:00Z").expect("a time"));
    let (age, today) =
        (age.unwrap_or_default().as_millis(), humantime::format_rfc3339(now).to_string());
    let hex = |text: &str| String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
    let (old, new) = (hex(day), hex(&today[..day.len()]));
    let dump = dump.replace(&old, &new).replace(&old.to_uppercase(), &new);
    let schema = if dialect == "postgres" { "public" } else { "main" };
    let shift = |table, column| format!("UPDATE {schema}.{table} SET {column} = {column} + {age};");
    dump + &shift("ferrybus_inbox", "expires_at")
        + &shift("ferrybus_sagas", "due_at")
        + &shift("ferrybus_saga_answers", "expires_at")
}

async fn run_sql(url: &str, sql: String) {
    let pool = ferrybus::database::connect(url).await.expect("a database");
    let mut connection = pool.acquire().await.expect("a connection");
    // The tables of a SQLite dump are in no order.
    if url.starts_with("sqlite") {
        sqlx::raw_sql("PRAGMA foreign_keys = OFF")
            .execute(&mut *connection)
            .await
            .expect("a pragma");
    }
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *connection).await.expect("valid SQL");
    connection.close().await.expect("an end");
}

#[tokio::test]
async fn a_run_that_the_first_release_left_killed_migrates_and_resumes_with_exact_figures() {
    let servers = std::env::var("FERRYBUS_TEST_URLS").unwrap_or_default();
    let postgres = servers.split_whitespace().find(|url| url.starts_with("postgres"));
    for (mode, server) in MODES.into_iter().flat_map(|mode| [(mode, None), (mode, Some(postgres))])
    {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("orders.jsonl"), orders(5).join("\n")).unwrap();
        let (dialect, url) = match server {
            None => ("sqlite", format!("sqlite://{}/shop.db", folder.path().display())),
            Some(None) => continue,
            Some(Some(server)) => {
                let name = format!("d{}", uuid::Uuid::now_v7().simple());
                run_sql(server, format!("CREATE DATABASE {name}")).await;
                ("postgres", format!("{server}?dbname={name}"))
            }
        };
        run_sql(&url, killed_today(mode, dialect)).await;
        let arguments = [
            "--mode",
            mode,
            "--broker",
            &url,
            "--database",
            &url,
            "--orders",
            "orders.jsonl",
            "--json",
        ];
        let output = checkout(folder.path(), &arguments);
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).trim(),
            TOTALS_OF_5_ROUNDS,
            "{mode} on {dialect}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let unbroken = format!("sqlite://{}/unbroken.db", folder.path().display());
        checkout(
            folder.path(),
            &["--mode", mode, "--database", &unbroken, "--orders", "orders.jsonl"],
        );
        assert_eq!(facts(&url).await, facts(&unbroken).await, "{mode} on {dialect}");
    }
}

/// Everything that the services did, and what the read model shows of each order.
async fn facts(url: &str) -> Vec<String> {
    let pool = ferrybus::database::connect(url).await.expect("a database");
    let all = "SELECT order_id || ' ' || fact || ' ' || amount FROM checkout_facts
        UNION ALL SELECT order_id || ' ' || status || ' ' || lines FROM order_summaries";
    let mut facts: Vec<String> = sqlx::query_scalar(all).fetch_all(&pool).await.expect("facts");
    facts.sort();
    // A run that resumes notes each dead letter again, in case the kill came before its alert.
    facts.dedup_by(|a, b| a == b && a.contains("DEAD LETTER"));
    facts
}

#[cfg(target_os = "linux")]
#[test]
fn the_first_command_builds_no_brokers_client_and_nothing_that_needs_openssl() {
    let mut tree = Command::new(env!("CARGO"));
    let tree = tree.args("tree --offline -p checkout -e normal,build --prefix none".split(' '));
    let tree = String::from_utf8(tree.output().unwrap().stdout).unwrap();
    let crates = tree.lines().map(|line| Vec::from_iter(line.split(' ').take(2)));
    let crates = std::collections::BTreeSet::from_iter(crates);
    assert!((50..=202).contains(&crates.len()), "{} crates", crates.len());
    for heavy in ["openssl", "aws-", "rdkafka", "cmake"] {
        assert!(!crates.iter().any(|it| it[0].starts_with(heavy)), "{heavy}");
    }
}
