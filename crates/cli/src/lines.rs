//! Splits text into payloads, without ever holding more than two messages' worth.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const RAW: &str = "or send its bytes unchanged with --raw";

/// Turns text that has a byte-order mark into UTF-8 with none, and leaves any other bytes alone.
pub fn decoded<R: Read>(input: R) -> impl Read + use<R> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// All of the input, unchanged.
pub fn whole(input: impl Read, limit: usize) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    input.take(limit as u64 + 1).read_to_end(&mut all)?;
    check_size(all.len(), limit).map(|()| all)
}

fn check_size(size: usize, limit: usize) -> Result<()> {
    ensure!(size <= limit, "the message is too large: the limit is {limit} bytes");
    Ok(())
}

fn parse_json(text: &[u8]) -> serde_json::Result<IgnoredAny> {
    serde_json::from_slice(text)
}

pub struct Lines {
    input: Box<dyn BufRead + Send>,
    limit: usize,
    /// The number of the line that was returned or refused last, from 1.
    pub number: usize,
    lines_read: usize,
    /// The line after that one, if it has been read already.
    ahead: Option<Result<Vec<u8>>>,
}

impl Lines {
    pub fn new(input: impl Read + Send + 'static, limit: usize) -> Self {
        let input = Box::new(BufReader::with_capacity(64 << 10, decoded(input)));
        Self { input, limit, number: 0, lines_read: 0, ahead: None }
    }

    /// The next line that is not blank, without its line ending.
    pub fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        let line = self.ahead.take().or_else(|| self.read().transpose());
        self.number = self.lines_read;
        let Some(line) = line.transpose()? else { return Ok(None) };
        let is_json = matches!(line.trim_ascii_start(), [b'{' | b'[', ..]);
        if is_json && parse_json(&line).is_err_and(|cause| cause.is_eof()) {
            // One broken line is a message like any other, unless the next line goes on with it.
            self.ahead = self.read().transpose();
            if let Some(Ok(next)) = &self.ahead
                && (line.trim_ascii().len() == 1
                    || !parse_json(&[&line[..], b"\n", next].concat())
                        .is_err_and(|it| !it.is_eof()))
            {
                bail!(
                    "this JSON goes on in the next line, and each line is one message; \
                     put each value on one line, as `jq -c` does, {RAW}"
                );
            }
        }
        Ok(Some(line))
    }

    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            self.lines_read += 1;
            let mut line = Vec::new();
            let length =
                (&mut self.input).take(self.limit as u64 + 1).read_until(b'\n', &mut line)?;
            if length == 0 {
                return Ok(None);
            }
            // Files that were joined have one each.
            if line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
            while line.pop_if(|byte| matches!(byte, b'\n' | b'\r')).is_some() {}
            let is_text = !line.contains(&0);
            ensure!(
                !is_text || !line.contains(&b'\r'),
                "the line has a CR with no LF after it; save the file with LF or CRLF line endings, {RAW}"
            );
            check_size(length, self.limit)?;
            ensure!(
                is_text,
                "the line has a NUL byte, as UTF-16 with no byte-order mark and binary files do; \
                 save the file as UTF-8, {RAW}"
            );
            ensure!(
                str::from_utf8(&line).is_ok(),
                "the line is not UTF-8; save the file as UTF-8, {RAW}"
            );
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }
}
