//! Why a case did not run, and the line that sums that up.

use std::collections::BTreeMap;
use std::fmt;

/// Why a case does not apply. A case returns it as its error.
#[derive(Debug)]
pub struct Unsupported(pub &'static str);

/// As [`Unsupported`], where the method that it names first would let the case run.
#[derive(Debug)]
pub(crate) struct Needs(pub &'static str, pub &'static str);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }
}

impl std::error::Error for Unsupported {}

impl std::error::Error for Needs {}

pub(crate) const NO_RECORDS: Needs =
    Needs("Adapter::records", "the adapter keeps no group records");

/// What one target's run left unproven.
#[derive(Default)]
pub(crate) struct Gaps {
    /// Methods that the adapter lacks, and how many cases failed for that.
    pub lacked: BTreeMap<&'static str, usize>,
    /// Methods that would let cases run, and how many.
    pub needed: BTreeMap<&'static str, usize>,
    /// Cases that a limit of the broker rules out.
    pub ruled_out: usize,
}

fn list(methods: &BTreeMap<&str, usize>) -> String {
    Vec::from_iter(methods.iter().map(|(method, cases)| format!("`{method}` ({cases})"))).join(", ")
}

/// The last line of a run.
pub(crate) fn summary(gaps: &BTreeMap<String, Gaps>) -> String {
    let mut sentences = Vec::new();
    for (target, Gaps { lacked, needed, ruled_out }) in gaps {
        if !lacked.is_empty() {
            sentences.push(format!("{target} failed cases because it lacks {}.", list(lacked)));
        }
        if !needed.is_empty() {
            sentences.push(format!("{target} SKIPPED cases that need {}.", list(needed)));
        }
        if *ruled_out > 0 {
            sentences.push(format!("{target} skipped {ruled_out} that its broker rules out."));
        }
    }
    if sentences.is_empty() { "No case was skipped.".to_owned() } else { sentences.join(" ") }
}
