//! A page with a bar chart for each scenario and size.

use super::{EMULATORS, HEADINGS, Row, escape};

const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><title>ferrybus benchmarks</title>
<style>
body { font: 14px system-ui; margin: 2em; color-scheme: light }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .15em .7em; text-align: right; white-space: nowrap }
tbody { border-top: 1px solid #ccc }
.bar { height: 1em; min-width: 1px; background: #999 } .ferrybus { background: #0b6bcb }
</style>
<h1>ferrybus benchmarks</h1>
<p>Medians of interleaved runs. Bars show messages a second, or p99 for latency.</p>
"#;
const BAR_PIXELS: f64 = 360.0;

fn charted(row: &Row) -> f64 {
    row.medians.latency_ms.map_or(row.medians.msgs_per_sec, |[_, p99, _]| p99)
}

pub fn page(mut rows: Vec<Row>) -> String {
    rows.sort_by_key(|row| (row.scenario.clone(), row.payload_bytes, row.broker.clone()));
    let mut page = format!("{HEAD}<p>{EMULATORS}</p>\n");
    for chart in rows.chunk_by(|a, b| a.work() == b.work()) {
        let longest = chart.iter().map(charted).fold(f64::MIN_POSITIVE, f64::max);
        page += &format!(
            "<h2>{}</h2>\n<table><tr><th>{}<th>\n",
            escape(&chart[0].work()),
            HEADINGS.join("<th>")
        );
        for broker in chart.chunk_by(|a, b| a.broker == b.broker) {
            page += &format!("<tbody title=\"{}\">\n", escape(&broker[0].server));
            for row in broker {
                let (cells, pixels) = (
                    row.cells().map(|cell| escape(&cell)).join("<td>"),
                    BAR_PIXELS * charted(row) / longest,
                );
                let subject = escape(&row.subject);
                page += &format!(
                    "<tr><td>{cells}<td><div class=\"bar {subject}\" style=\"width: {pixels:.0}px\"></div>\n"
                );
            }
        }
        page += "</table>\n";
    }
    page
}
