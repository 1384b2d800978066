//! Makes the behaviour table of the docs from a report.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;

/// Beside the cases about a network or a temporary subscription, for a broker that has none.
const MOST_UNSUPPORTED: usize = 3;
const PREFACE: &str = "# Behaviour

Each row is a case of the [contract suite](testing.md). A tick means that it passes, and a number
points to the limit that keeps it from running. An emulator shows that the adapter follows the
documented API. It says nothing certain about AWS or Google. [Brokers](brokers.md) has the limits
that no case shows.

**Azure Service Bus has no column: no case has run on Azure or on Microsoft's emulator.** `amqp1` is
Artemis. What only Service Bus does has been tested against a scripted peer alone.

`just contract` writes this page from `target/reports/contract.json`, after a whole run on the native
test brokers. CI fails if it is out of date.
";

#[derive(Deserialize)]
struct Row {
    broker: String,
    server: String,
    launcher: String,
    area: String,
    case: String,
    result: String,
    reason: String,
}

fn needs_listeners(row: &Row) -> bool {
    matches!(&*row.area, "broadcast" | "requests")
}

fn line(first: &str, cells: impl Iterator<Item = String>) -> String {
    format!("| {first} | {} |\n", Vec::from_iter(cells).join(" | "))
}

fn render(rows: &[Row]) -> Result<String> {
    let cases = Vec::from_iter(rows.chunk_by(|a, b| a.case == b.case));
    let columns = cases.first().copied().unwrap_or_default();
    let mut page =
        format!("{PREFACE}\n| Column | Server | Passes | Unsupported |\n|---|---|---|---|\n");
    for Row { broker, server, .. } in columns {
        let count = |result| {
            rows.iter().filter(|row| row.broker == *broker && row.result == result).count()
        };
        let is_limit = |row: &&Row| {
            let is_about_a_server = row.area == "network"
                || row.case.starts_with("work_resumes")
                || (needs_listeners(row) && row.case.contains("an_outage"));
            row.broker == *broker
                && row.result == "unsupported"
                && !(row.launcher == "embedded" && is_about_a_server)
                && !(row.broker == "sqs" && needs_listeners(row))
        };
        ensure!(
            rows.iter().filter(is_limit).count() <= MOST_UNSUPPORTED,
            "{broker} has too many unsupported cases"
        );
        page +=
            &format!("| {broker} | {server} | {} | {} |\n", count("pass"), count("unsupported"));
    }
    let (differing, same): (Vec<&[Row]>, Vec<&[Row]>) =
        cases.iter().partition(|case| case.iter().any(|row| row.result != "pass"));
    for (title, cases) in [("Where they differ", differing), ("The same on all", same)] {
        page += &format!(
            "\n## {title}\n\n{}",
            line("Area | Case", columns.iter().map(|row| row.broker.clone()))
        );
        page += &format!("|{}\n", "---|".repeat(columns.len() + 2));
        let mut reasons = Vec::new();
        for case in cases {
            let cell = |row: &Row| match &*row.result {
                "pass" => "✓".to_owned(),
                _ => {
                    if !reasons.contains(&row.reason) {
                        reasons.push(row.reason.clone());
                    }
                    (1 + reasons.iter().take_while(|reason| **reason != row.reason).count())
                        .to_string()
                }
            };
            page += &line(
                &format!("{} | {}", case[0].area, case[0].case).replace('_', " "),
                case.iter().map(cell),
            );
        }
        for (number, reason) in (1..).zip(reasons) {
            page += &format!("{}{number}. {reason}\n", if number == 1 { "\n" } else { "" });
        }
    }
    Ok(page)
}

/// It only checks the page, unless `just contract` runs it.
pub fn publish(report: &Path, page: &Path) -> Result<()> {
    let text = render(&serde_json::from_slice::<Vec<Row>>(&std::fs::read(report)?)?)?;
    if std::env::var_os("FERRYBUS_WRITE_PAGES").is_some() {
        return Ok(std::fs::write(page, text)?);
    }
    let fresh = report.with_file_name("behaviour.md");
    std::fs::write(&fresh, &text)?;
    ensure!(
        std::fs::read_to_string(page)? == text,
        "docs/behaviour.md is out of date; run `just contract`, or copy {}",
        fresh.display()
    );
    Ok(())
}
