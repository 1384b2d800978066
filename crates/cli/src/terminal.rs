//! Showing other people's text, and asking the operator.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

/// One line of text in which nothing can control a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            // The second range reverses the direction of text.
            if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The same for several lines, which keep their tabs.
pub fn printable_lines(bytes: &[u8]) -> String {
    let line =
        |line: &[u8]| Vec::from_iter(line.split(|byte| *byte == b'\t').map(printable)).join("\t");
    Vec::from_iter(bytes.split(|byte| *byte == b'\n').map(line)).join("\n")
}

pub fn excerpt(bytes: &[u8], width: usize) -> String {
    let text = printable(&bytes[..bytes.len().min(4 * width + 4)]);
    if text.chars().count() <= width {
        text
    } else {
        text.chars().take(width - 1).chain(['…']).collect()
    }
}

pub fn json_line(value: &serde_json::Value) -> String {
    ferrybus::escape_controls(value.to_string())
}

/// Adds `data` as it is written, so that no number is rounded.
pub fn json_line_with(fields: &serde_json::Value, data: &str) -> Result<String> {
    #[derive(serde::Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        fields: &'a serde_json::Value,
        data: &'a serde_json::value::RawValue,
    }
    let data = data.replace(['\n', '\r', '\t'], " ");
    let line = Line { fields, data: serde_json::from_str(&data)? };
    Ok(ferrybus::escape_controls(serde_json::to_string(&line)?))
}

/// A time in the future, from a clock that is ahead, has the age zero.
pub fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

/// In its two largest units.
pub fn roughly(time: Duration) -> String {
    let seconds = time.as_secs();
    let parts = [
        (seconds / 86_400, 'd'),
        (seconds / 3600 % 24, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let largest = parts.iter().skip_while(|part| part.0 == 0).take(2).filter(|part| part.0 > 0);
    let text = Vec::from_iter(largest.map(|(count, unit)| format!("{count}{unit}"))).join(" ");
    if text.is_empty() { "0s".to_owned() } else { text }
}

pub fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Fails unless the operator agrees.
pub fn confirm(action: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "add --yes to {action}; nothing was changed");
    write!(io::stderr(), "Really {action}? [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_sequences_and_stray_bytes_are_spelled_out() {
        assert_eq!(super::printable(b"\x1b[2J \xc3\xa9\n\xff\xc2\x9b"), r"\u{1b}[2J é\n\xff\u{9b}");
    }
}
