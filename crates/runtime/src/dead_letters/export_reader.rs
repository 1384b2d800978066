//! Reads an export a line at a time, and refuses a line as soon as no dead letter can be so large.

use std::io::{self, BufRead};

use ferrybus_core::adapter::Capabilities;
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};

use crate::publish::{check_headers, check_size};

/// JSON spells a control character in six bytes.
const LINE_BYTES_PER_BYTE: usize = 6;
/// For the failure record, what the broker knew, and the punctuation.
const LINE_ROOM: usize = 1 << 20;
const MOST_ID_BYTES: usize = 128;

pub(super) fn unreadable(cause: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot read the export: {cause}"))
}

/// A lower bound on what a line of JSON holds. Parsing can take many times the memory of a line
/// that is all punctuation, and several times that of one that is all text.
#[derive(Default)]
struct Meter {
    is_in_string: bool,
    is_escaped: bool,
    string_bytes: usize,
    escapes: usize,
    other_bytes: usize,
}

impl Meter {
    fn add(&mut self, bytes: &[u8]) {
        for byte in bytes {
            match (std::mem::take(&mut self.is_escaped), self.is_in_string, byte) {
                (false, true, b'\\') => (self.is_escaped, self.escapes) = (true, self.escapes + 1),
                (false, true, b'"') => self.is_in_string = false,
                (_, true, _) => self.string_bytes += 1,
                (_, false, _) => {
                    (self.is_in_string, self.other_bytes) = (*byte == b'"', self.other_bytes + 1);
                }
            }
        }
    }

    fn may_fit(&self, max_message_bytes: usize) -> bool {
        // An escape has up to four more characters, and base64 has four for three bytes.
        let text = self.string_bytes.saturating_sub(4 * self.escapes).max(self.escapes);
        self.other_bytes <= LINE_ROOM && text <= max_message_bytes.div_ceil(3) * 4 + LINE_ROOM
    }
}

pub(super) struct ExportReader<R> {
    pub input: R,
    pub limits: Capabilities,
    pub checks_headers: bool,
    pub line_number: usize,
}

impl<R: BufRead> ExportReader<R> {
    pub fn next_letter(&mut self) -> Result<Option<DeadLetter>> {
        loop {
            self.line_number += 1;
            let number = self.line_number;
            let on_line = |error: Error| error.context(format_args!("line {number}"));
            let line = self.next_line().map_err(on_line)?;
            let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            if line.is_empty() {
                return Ok(None);
            } else if !json.is_empty() {
                return self.parse(json).map(Some).map_err(on_line);
            }
        }
    }

    fn next_line(&mut self) -> Result<Vec<u8>> {
        let (mut line, mut meter) = (Vec::new(), Meter::default());
        let limit = self.limits.max_message_bytes;
        while line.last() != Some(&b'\n') {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            let Some(piece) = buffer.split_inclusive(|byte| *byte == b'\n').next() else { break };
            meter.add(piece);
            let length = piece.len();
            if !meter.may_fit(limit)
                || line.len() + length > limit * LINE_BYTES_PER_BYTE + LINE_ROOM
            {
                let text = format!("it is too large: the limit on a message is {limit} bytes");
                return Err(Error::new(ErrorKind::TooLarge, text));
            }
            line.try_reserve(length).map_err(|cause| unreadable(cause.into()))?;
            line.extend_from_slice(piece);
            self.input.consume(length);
        }
        Ok(line)
    }

    fn parse(&self, json: &[u8]) -> Result<DeadLetter> {
        str::from_utf8(json).map_err(|_| Error::new(ErrorKind::Format, "it is not UTF-8 text"))?;
        let letter = DeadLetter::from_json(json)?;
        let id = letter.id().as_bytes();
        if !(1..=MOST_ID_BYTES).contains(&id.len()) || !id.iter().all(u8::is_ascii_graphic) {
            let text = format!("`id` must have 1 to {MOST_ID_BYTES} visible ASCII characters");
            return Err(Error::new(ErrorKind::Format, text));
        }
        check_size(letter.message(), &self.limits)?;
        if self.checks_headers {
            let advice = "this broker cannot store it, but an archive can";
            check_headers(letter.message(), &self.limits).map_err(|error| error.context(advice))?;
        }
        Ok(letter)
    }
}
