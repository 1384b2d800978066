//! Splits input into payloads, without ever holding more than one message's worth.

use std::io::{BufRead, Read};

use anyhow::{Result, bail, ensure};

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Lines<R> {
    input: R,
    limit: usize,
    /// The number of the latest line, from 1.
    pub number: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, limit: usize) -> Self {
        Self { input, limit, number: 0 }
    }

    /// The next line that is not blank, without its line ending.
    pub fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            self.number += 1;
            let mut line = Vec::new();
            if (&mut self.input).take(self.limit as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            self.check_size(&line)?;
            if self.number == 1 && line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            } else if self.number == 1
                && matches!(line[..], [0xff, 0xfe, _, 0, ..] | [0xfe, 0xff, 0, ..])
            {
                bail!("the input is UTF-16; save it as UTF-8, or send it whole with --raw");
            }
            line.pop_if(|byte| *byte == b'\n');
            line.pop_if(|byte| *byte == b'\r');
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }

    /// All of the input, unchanged.
    pub fn whole(&mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        (&mut self.input).take(self.limit as u64 + 1).read_to_end(&mut all)?;
        self.check_size(&all).map(|()| all)
    }

    fn check_size(&self, payload: &[u8]) -> Result<()> {
        ensure!(
            payload.len() <= self.limit,
            "the message is too large: the limit is {} bytes",
            self.limit
        );
        Ok(())
    }
}
