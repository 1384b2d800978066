//! One chart of what ferrybus costs, for a page that cannot hold HTML.

use super::{Row, escape};

const LEFT: f64 = 210.0;
/// The length of a bar at the raw client's rate.
const LEVEL: f64 = 300.0;
const LONGEST_RATIO: f64 = 1.25;
const LINE: usize = 20;

pub fn chart(rows: &[Row]) -> String {
    let charted = |row: &&Row| {
        let is_plain = ["publish", "consume"].contains(&&*row.scenario);
        is_plain && row.subject == "raw" && row.payload_bytes == 1024
    };
    let mut bars = String::new();
    let mut top = 2 * LINE;
    for row in rows.iter().filter(charted) {
        let Some(ratio) = row.ferrybus_ratio else { continue };
        let (label, baseline) = (escape(&format!("{} {}", row.label(), row.scenario)), top + 12);
        let (width, figure) = (LEVEL * ratio.min(LONGEST_RATIO), LEFT - 8.0);
        bars += &format!(
            r##"<text x="10" y="{baseline}">{label}</text>
<text x="{figure}" y="{baseline}" text-anchor="end">{ratio:.2}</text>
<rect x="{LEFT}" y="{top}" width="{width:.0}" height="14" fill="#0b6bcb"/>
"##
        );
        top += LINE;
    }
    let (level, height) = (LEFT + LEVEL, top + LINE / 2);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="22" font-weight="bold">The rate of ferrybus ÷ that of the raw client, at 1 KiB</text>
{bars}<text x="{level}" y="26" text-anchor="middle">raw</text>
<path d="M{level} 32V{top}" stroke="#333"/>
</svg>
"##
    )
}
