//! The results, as JSON and as a table.

mod html;
mod svg;

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::backend::Server;
use crate::tally::Measured;
use crate::{Scenario, Subject};

const EMULATORS: &str = "* An emulator. Its figures show the overhead of ferrybus, and say nothing about AWS or Google.";
const HEADINGS: [&str; 9] = [
    "Broker",
    "Scenario",
    "Subject",
    "Messages/s",
    "Range",
    "ferrybus ÷ this",
    "CPU µs",
    "Peak MB",
    "p50, p99, p99.9 ms",
];

/// One subject's runs, by round.
pub struct Runs {
    pub scenario: Scenario,
    pub subject: Subject,
    pub measured: Vec<Measured>,
}

/// Each figure is a median.
#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    broker: String,
    server: String,
    stand_in: bool,
    scenario: String,
    payload_bytes: usize,
    subject: String,
    #[serde(flatten)]
    medians: Measured,
    msgs_per_sec_range: [f64; 2],
    runs: usize,
    /// The rate of ferrybus over this subject's, in the same round.
    ferrybus_ratio: Option<f64>,
}

pub fn name_of(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;")
}

fn rounded(figure: f64) -> f64 {
    (figure * 1000.0).round() / 1000.0
}

pub fn median(figures: impl Iterator<Item = f64>) -> Option<f64> {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    Some(rounded((figures.get(figures.len() / 2)? + figures[(figures.len() - 1) / 2]) / 2.0))
}

impl Row {
    pub fn new(server: &Server, payload_bytes: usize, runs: &Runs, all: &[Runs]) -> Self {
        let of = |figure: &dyn Fn(&Measured) -> Option<f64>| {
            median(runs.measured.iter().filter_map(figure))
        };
        let rates = || runs.measured.iter().map(|run| run.msgs_per_sec);
        let is_compared = runs.subject != Subject::Ferrybus
            && !matches!(runs.scenario, Scenario::Latency | Scenario::OutboxLatency);
        let ours = all.iter().filter(|ours| {
            is_compared && (ours.scenario, ours.subject) == (runs.scenario, Subject::Ferrybus)
        });
        let [p50, p99, p999] = [0, 1, 2].map(|place| of(&|run| Some(run.latency_ms?[place])));
        Self {
            broker: server.backend.name.clone(),
            server: server.server.clone(),
            stand_in: server.server.contains("emulator"),
            scenario: name_of(runs.scenario),
            subject: name_of(runs.subject),
            payload_bytes,
            medians: Measured {
                msgs_per_sec: median(rates()).unwrap_or_default(),
                cpu_us_per_msg: of(&|run| Some(run.cpu_us_per_msg)).unwrap_or_default(),
                peak_memory_bytes: of(&|run| run.peak_memory_bytes),
                latency_ms: p50.zip(p99).zip(p999).map(|((p50, p99), p999)| [p50, p99, p999]),
            },
            msgs_per_sec_range: [rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max)]
                .map(rounded),
            runs: runs.measured.len(),
            ferrybus_ratio: median(
                ours.flat_map(|ours| &ours.measured)
                    .zip(rates())
                    .map(|(ours, rate)| ours.msgs_per_sec / rate),
            ),
        }
    }

    fn label(&self) -> String {
        format!("{}{}", self.broker, if self.stand_in { "*" } else { "" })
    }

    fn work(&self) -> String {
        format!("{} {} B", self.scenario, self.payload_bytes)
    }

    fn cells(&self) -> [String; 9] {
        let (
            Measured { msgs_per_sec, cpu_us_per_msg, peak_memory_bytes, latency_ms },
            [least, most],
        ) = (self.medians, self.msgs_per_sec_range);
        [
            self.label(),
            self.work(),
            self.subject.clone(),
            format!("{msgs_per_sec:.0}"),
            format!("{least:.0}–{most:.0}"),
            self.ferrybus_ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
            format!("{cpu_us_per_msg:.1}"),
            peak_memory_bytes.map(|bytes| format!("{:.0}", bytes / 1e6)).unwrap_or_default(),
            latency_ms.map(|all| all.map(|ms| format!("{ms:.1}")).join(", ")).unwrap_or_default(),
        ]
    }
}

pub fn table(rows: &[Row]) -> String {
    let lines =
        Vec::from_iter([HEADINGS.map(String::from)].into_iter().chain(rows.iter().map(Row::cells)));
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let pad = |(column, cell): (usize, &String)| match column {
        0..3 => format!("{cell:0$}", width(column)),
        _ => format!("{cell:>0$}", width(column)),
    };
    let line = |cells: &[String; 9]| {
        Vec::from_iter(cells.iter().enumerate().map(pad)).join("  ").trim_end().to_owned() + "\n"
    };
    let note = rows.iter().any(|row| row.stand_in).then(|| format!("{EMULATORS}\n"));
    lines.iter().map(line).chain(note).collect()
}

/// Rows of other runs stay in the files.
pub fn write(folder: &Path, fresh: &[Row]) -> Result<()> {
    let path = folder.join("bench.json");
    let mut rows: Vec<Row> = match path.exists() {
        true => serde_json::from_slice(&std::fs::read(&path)?)
            .with_context(|| format!("cannot read {path:?}"))?,
        false => Vec::new(),
    };
    let key = |row: &Row| (row.broker.clone(), row.work(), row.subject.clone());
    rows.retain(|old| fresh.iter().all(|new| key(new) != key(old)));
    rows.extend_from_slice(fresh);
    std::fs::create_dir_all(folder)?;
    std::fs::write(path, serde_json::to_string_pretty(&rows)?)?;
    std::fs::write(folder.join("bench.svg"), svg::chart(&rows))?;
    Ok(std::fs::write(folder.join("bench.html"), html::page(rows))?)
}
