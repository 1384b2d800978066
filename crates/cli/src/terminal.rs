//! Showing other people's text, and asking the operator.

use std::io::{self, IsTerminal, Write};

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
