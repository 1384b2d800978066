//! Dead letters as JSON Lines.

use std::collections::HashSet;
use std::io::{self, BufRead, Read, Seek, Write};

use ferrybus_core::adapter::errors;
use ferrybus_core::{DeadLetter, Error, ErrorKind, Filter, Result};

use super::scan::{BATCH_BYTES, MOST_AT_ONCE};
use super::{DeadLetters, Place, Purpose};
use crate::publish::too_large;
use crate::support::each_within;

/// JSON spells a control character in six bytes.
const LINE_BYTES_PER_BYTE: usize = 6;
/// For the failure record, and what the broker knew.
const LINE_ROOM: usize = 1 << 20;

const MOST_ID_BYTES: usize = 128;

fn unreadable(cause: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot read the export: {cause}"))
}

struct Export<R> {
    input: R,
    max_message_bytes: usize,
    line_number: usize,
}

impl<R: BufRead> Export<R> {
    fn next_letter(&mut self) -> Result<Option<DeadLetter>> {
        let longest = self.max_message_bytes * LINE_BYTES_PER_BYTE + LINE_ROOM;
        loop {
            self.line_number += 1;
            let mut line = Vec::new();
            let length = self.input.by_ref().take(longest as u64 + 1).read_until(b'\n', &mut line);
            let json = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let letter = match length.map_err(unreadable)? {
                0 => return Ok(None),
                length if length > longest => Err(too_large("it is at least", length, longest)),
                _ if json.is_empty() => continue,
                _ => self.parse(json),
            };
            return letter
                .map(Some)
                .map_err(|error| error.context(format_args!("line {}", self.line_number)));
        }
    }

    fn parse(&self, json: &[u8]) -> Result<DeadLetter> {
        let text = str::from_utf8(json)
            .map_err(|_| Error::new(ErrorKind::Format, "it is not UTF-8 text"))?;
        let letter = DeadLetter::from_json(text.as_bytes())?;
        let id = letter.id().as_bytes();
        if !(1..=MOST_ID_BYTES).contains(&id.len()) || !id.iter().all(u8::is_ascii_graphic) {
            let text = format!("`id` must have 1 to {MOST_ID_BYTES} visible ASCII characters");
            return Err(Error::new(ErrorKind::Format, text));
        }
        match letter.message().size() {
            size if size > self.max_message_bytes => {
                Err(too_large("the message is", size, self.max_message_bytes))
            }
            _ => Ok(letter),
        }
    }
}

impl DeadLetters {
    /// Writes those that the filter picks as JSON Lines, and removes none. Returns how many there
    /// were, and [`Scan::partial`](super::Scan::partial). Writing blocks the task.
    pub async fn export(
        &self,
        filter: &Filter,
        mut output: impl Write,
    ) -> Result<(usize, Option<String>)> {
        let unwritable =
            |cause| Error::new(ErrorKind::Other, format!("cannot write the export: {cause}"));
        let mut count = 0;
        let write = |letter: DeadLetter| {
            count += 1;
            writeln!(output, "{}", letter.to_json()).map_err(unwritable)
        };
        let partial = self.for_each(filter, write).await?;
        output.flush().map_err(unwritable).map(|()| (count, partial))
    }

    /// Adds the dead letters of an export, with their ids and records, and returns how many were not
    /// there already. It reads the input twice, so that a damaged one changes nothing. Reading
    /// blocks the task.
    pub async fn import(&self, input: impl BufRead + Seek) -> Result<usize> {
        if matches!(self.place, Place::Foreign(_)) && self.archive.is_none() {
            return Err(errors::foreign_import());
        }
        let keeper = self.archive.as_ref().map_or(&self.bus, |archive| &archive.bus);
        let max_message_bytes = keeper.capabilities().max_message_bytes;
        let (mut export, mut new) =
            (Export { input, max_message_bytes, line_number: 0 }, HashSet::new());
        while let Some(letter) = export.next_letter()? {
            if !new.insert(letter.id().to_owned()) {
                let text = format!(
                    "line {}: an earlier line has the id {} too",
                    export.line_number,
                    letter.id()
                );
                return Err(Error::new(ErrorKind::Format, text));
            }
        }
        export.input.rewind().map_err(unreadable)?;
        export.line_number = 0;
        let leave_out = |present: DeadLetter| {
            new.remove(present.id());
            Ok::<_, Error>(())
        };
        self.for_each(&Filter::all(), leave_out).await?;

        let (store, mut done) = (self.store(Purpose::Add).await?, 0);
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < MOST_AT_ONCE
                && bytes < BATCH_BYTES
                && let Some(letter) = export.next_letter()?
            {
                if new.contains(letter.id()) {
                    bytes += letter.message().size();
                    batch.push(letter);
                }
            }
            if batch.is_empty() || self.report(done).is_break() {
                return Ok(done);
            }
            let put = each_within(self.bus.timeout, batch.len(), store.put(&batch));
            let stored = self.audited("import", &batch, None, &mut done, put).await;
            stored.map_err(|error| {
                error.context(format_args!("stopped after {done} dead letters"))
            })?;
        }
    }
}
