//! Showing a payload, and taking back an edited one.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use similar::TextDiff;

use crate::lines::BYTE_ORDER_MARK;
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

/// What an editor starts with.
pub fn editable(payload: &[u8]) -> Vec<u8> {
    match Form::of(payload) {
        Form::Json => Form::Json.spell(payload).into(),
        _ => payload.into(),
    }
}

/// A file's bytes, without what an editor puts around JSON.
pub fn from_file(file: &[u8]) -> &[u8] {
    let bare = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file).trim_ascii();
    if is_json(bare) { bare } else { file }
}

/// Undoes what [`editable`] and the editor added.
pub fn from_editor(original: &[u8], saved: &[u8]) -> Vec<u8> {
    let (form, mut saved) = (Form::of(original), from_file(saved));
    if form == Form::Text && !original.ends_with(b"\n") {
        saved = saved.strip_suffix(b"\r\n").or(saved.strip_suffix(b"\n")).unwrap_or(saved);
    }
    let compact = |json| jsonxf::minimize(str::from_utf8(json).ok()?).ok();
    match compact(saved).filter(|_| form == Form::Json && is_json(saved)) {
        Some(json) if compact(original).as_ref() == Some(&json) => original.into(),
        Some(json) if !original.trim_ascii().contains(&b'\n') => json.into(),
        _ => saved.into(),
    }
}

/// A unified diff that is safe to show.
pub fn diff(before: &[u8], after: &[u8]) -> String {
    let form = match (Form::of(before), Form::of(after)) {
        (Form::Json, Form::Json) => Form::Json,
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
        let original = br#"{"z":1.10,"big":123456789012345678901234567890,"a":"x  y"}"#;
        let shown = String::from_utf8(editable(original)).unwrap();
        let saved = format!("\u{feff}{}\r\n", shown.replace("1.10", "2.50").replace('\n', "\r\n"));
        assert_eq!(
            from_editor(original, saved.as_bytes()),
            String::from_utf8_lossy(original).replace("1.10", "2.50").as_bytes()
        );
        assert_eq!(from_editor(br#"{ "a": 1 }"#, b"{\n  \"a\": 1\n}\n"), br#"{ "a": 1 }"#);
        assert_eq!(from_editor(b"tpyo", b"typo\n"), b"typo");
    }

    #[test]
    fn deep_json_is_not_indented() {
        assert!(Form::of(("[".repeat(100_000) + &"]".repeat(100_000)).as_bytes()) == Form::Text);
    }
}
