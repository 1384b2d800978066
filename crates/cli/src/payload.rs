//! Showing a payload, and taking back an edited one.

use std::fmt::Write;
use std::io::Read;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use similar::TextDiff;

use crate::lines::{BYTE_ORDER_MARK, decoded};
use crate::terminal::printable_lines;

/// Indenting can make JSON a hundred times longer.
const MOST_INDENTED_BYTES: usize = 256 << 10;
const HEX_WIDTH: usize = 16;
const DIFF_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    Json,
    Text,
    Hex,
}

fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<Value>(bytes).is_ok()
}

impl Form {
    pub fn of(payload: &[u8]) -> Self {
        if payload.contains(&0) || str::from_utf8(payload).is_err() {
            Self::Hex
        } else if payload.len() <= MOST_INDENTED_BYTES && is_json(payload) {
            Self::Json
        } else {
            Self::Text
        }
    }

    /// JSON keeps its numbers and the order of its fields. The result may hold control characters.
    pub fn spell(self, payload: &[u8]) -> String {
        let text = || String::from_utf8_lossy(payload);
        match self {
            Self::Json => jsonxf::pretty_print(&text()).unwrap_or_else(|_| text().into()),
            Self::Text => text().into(),
            Self::Hex => hex(payload),
        }
    }
}

fn hex(payload: &[u8]) -> String {
    let mut dump = String::new();
    for (row, bytes) in payload.chunks(HEX_WIDTH).enumerate() {
        let digits = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x} ")));
        let letter = |byte: &u8| if (b' '..=b'~').contains(byte) { char::from(*byte) } else { '.' };
        let letters = String::from_iter(bytes.iter().map(letter));
        let _ = writeln!(dump, "{:08x}  {digits:1$} {letters}", row * HEX_WIDTH, 3 * HEX_WIDTH);
    }
    dump
}

/// Only such JSON can be indented for an editor, and then be given its exact form again.
fn is_compact_json(payload: &[u8]) -> bool {
    Form::of(payload) == Form::Json && compact(payload).is_some_and(|json| json == payload)
}

fn compact(json: &[u8]) -> Option<Vec<u8>> {
    let text = str::from_utf8(json).ok().filter(|_| is_json(json))?;
    Some(jsonxf::minimize(text).ok()?.into())
}

/// What an editor starts with. `None` if it would change bytes by itself: in a binary payload, or
/// one with mixed line endings.
pub fn editable(payload: &[u8]) -> Option<String> {
    let text = str::from_utf8(payload).ok().filter(|_| Form::of(payload) != Form::Hex)?;
    let [returns, feeds, both] = ["\r", "\n", "\r\n"].map(|ending| text.matches(ending).count());
    match is_compact_json(payload) {
        true => Some(Form::Json.spell(payload)),
        false => (returns == 0 || (returns == both && feeds == both)).then(|| text.to_owned()),
    }
}

/// A file's bytes, without what an editor puts around JSON.
pub fn from_file(file: Vec<u8>) -> Vec<u8> {
    let mut text = Vec::new();
    let is_text = decoded(&file[..]).read_to_end(&mut text).is_ok();
    if is_text && is_json(&text) { text.trim_ascii().to_vec() } else { file }
}

/// Undoes what [`editable`] and the editor added.
pub fn from_editor(original: &[u8], saved: &str) -> Vec<u8> {
    let mut text = saved.replace("\r\n", "\n");
    if !original.starts_with(BYTE_ORDER_MARK) {
        text = text.trim_start_matches('\u{feff}').to_owned();
    }
    if !original.ends_with(b"\n") && text.ends_with('\n') {
        text.pop();
    }
    match compact(text.as_bytes()).filter(|_| is_compact_json(original)) {
        Some(json) => json,
        None if original.contains(&b'\r') => text.replace('\n', "\r\n").into(),
        None => text.into(),
    }
}

/// A unified diff that is safe to show.
pub fn diff(before: &[u8], after: &[u8]) -> String {
    let form = match (Form::of(before), Form::of(after)) {
        (_, Form::Json) if is_compact_json(before) => Form::Json,
        (Form::Hex, _) | (_, Form::Hex) => Form::Hex,
        _ => Form::Text,
    };
    let [before, after] =
        [before, after].map(|payload| printable_lines(form.spell(payload).as_bytes()));
    let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(&before, &after);
    diff.unified_diff().missing_newline_hint(false).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_changes_only_what_was_typed() {
        let compact = r#"{"z":1.10,"big":123456789012345678901234567890,"a":"x  y"}"#;
        for original in [
            compact,
            "{\"z\": 1.10, \"a\": 2}\n",
            "\u{feff}[1.10]",
            "a,b\r\n1.10,2\r\n",
            "{\"z\":1.10,}",
        ] {
            let shown = editable(original.as_bytes()).unwrap().replace("\r\n", "\n");
            let on_windows = format!("{}\r\n", shown.trim_end().replace('\n', "\r\n"));
            for saved in [shown, on_windows] {
                assert_eq!(from_editor(original.as_bytes(), &saved), original.as_bytes());
                let edited = from_editor(original.as_bytes(), &saved.replace("1.10", "2.50"));
                assert_eq!(edited, original.replace("1.10", "2.50").as_bytes());
            }
        }
        assert_eq!([&b"a\r\nb\n"[..], b"\xff", b"a\rb"].map(editable), [None, None, None]);
    }

    #[test]
    fn deep_json_is_not_indented() {
        assert!(Form::of(("[".repeat(100_000) + &"]".repeat(100_000)).as_bytes()) == Form::Text);
    }
}
