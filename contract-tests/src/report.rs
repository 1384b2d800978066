//! The results of a run, as JSON and as a table.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::Target;
use crate::cases::Case;

pub(crate) enum Verdict {
    Pass,
    Fail(String),
    /// It failed because the adapter left this method out.
    Lacks(&'static str),
    /// With the method that would let it run, if there is one.
    Unsupported(String, Option<&'static str>),
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub broker: String,
    server: String,
    launcher: String,
    area: &'static str,
    case: &'static str,
    result: &'static str,
    pub reason: String,
}

impl Row {
    pub fn new(target: &Target, case: &Case, verdict: &Verdict) -> Self {
        let (result, reason) = match verdict {
            Verdict::Pass => ("pass", String::new()),
            Verdict::Fail(reason) => ("fail", reason.clone()),
            Verdict::Lacks(method) => {
                ("fail", format!("the adapter does not implement `{method}`"))
            }
            Verdict::Unsupported(reason, _) => ("unsupported", reason.clone()),
        };
        let (broker, server, launcher) =
            (target.name.clone(), target.server.clone(), target.launcher.clone());
        Self { broker, server, launcher, area: case.area, case: case.name, result, reason }
    }
}

/// `rows` are sorted by case.
pub(crate) fn write(path: &Path, rows: &[Row]) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    std::fs::write(path, serde_json::to_string_pretty(rows)?)?;
    let mut brokers: Vec<&str> = Vec::new();
    for row in rows {
        if !brokers.contains(&row.broker.as_str()) {
            brokers.push(&row.broker);
        }
    }
    let width = rows.iter().map(|row| row.case.len()).max().unwrap_or(0);
    let line = |first: &str, cells: Vec<&str>| {
        let cells: String = cells.iter().map(|cell| format!("  {cell:11}")).collect();
        println!("{first:width$}{}", cells.trim_end());
    };
    line("", brokers.clone());
    for case in rows.chunk_by(|a, b| a.case == b.case) {
        let result = |broker: &&str| {
            case.iter().find(|row| row.broker == *broker).map_or("-", |row| row.result)
        };
        line(case[0].case, brokers.iter().map(result).collect());
    }
    println!("\nwrote {}", path.display());
    Ok(())
}
