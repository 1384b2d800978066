//! The example, run as a user runs it: on SQLite, and on the brokers in `FERRYBUS_TEST_URLS`.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

fn checkout(folder: &Path, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_checkout"));
    command
        .current_dir(folder)
        .env_remove("FERRYBUS_URL")
        .args(arguments)
        .output()
        .expect("it runs")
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
    let expected = r#"{"orders":200,"confirmed":50,"out_of_stock":50,"payment_declined":25,"dead_lettered":75,"charged":"50007.525"}"#;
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
                expected,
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
