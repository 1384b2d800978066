//! Dead letters as JSON Lines.

use std::collections::HashSet;
use std::io::{BufRead, Seek, Write};

use ferrybus_core::adapter::errors;
use ferrybus_core::{DeadLetter, Error, ErrorKind, Filter, Result};

use super::export_reader::{ExportReader, unreadable};
use super::scan::{BATCH_BYTES, MOST_AT_ONCE};
use super::{DeadLetters, Place, Purpose};
use crate::support::each_within;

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
    ///
    /// # Errors
    /// `Format`, `TooLarge` or `InvalidMessage` names the first line that cannot be stored here.
    pub async fn import(&self, input: impl BufRead + Seek) -> Result<usize> {
        if matches!(self.place, Place::Foreign(_)) && self.archive.is_none() {
            return Err(errors::foreign_import());
        }
        let keeper = self.archive.as_ref().map_or(&self.bus, |archive| &archive.bus);
        let (store, limits) = (self.store(Purpose::Add).await?, keeper.capabilities().clone());
        let checks_headers = !store.takes_any_headers();
        let (mut export, mut new) =
            (ExportReader { input, limits, checks_headers, line_number: 0 }, HashSet::new());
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

        let mut done = 0;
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
