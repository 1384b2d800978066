//! The rule for the names of topics, groups and namespaces.

use crate::{Error, ErrorKind, Result};

const MAX_NAME: usize = 64;
pub(crate) const SEPARATOR: &str = "--";

/// Checks the name of a topic, group or namespace. `what` says which, for the error.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric();
    let problem = if name.is_empty() || name.len() > MAX_NAME {
        format!("must have 1 to {MAX_NAME} characters")
    } else if !name.chars().all(|c| plain(c) || "._-".contains(c)) {
        "may hold only ASCII letters, digits, `.`, `_` and `-`".to_owned()
    } else if !name.starts_with(plain) || !name.ends_with(plain) {
        "must start and end with a letter or digit".to_owned()
    } else if name.contains(SEPARATOR) {
        format!("may not hold `{SEPARATOR}`, which separates the parts of resource names")
    } else {
        return Ok(());
    };
    let shown: String = name.chars().take(MAX_NAME + 1).collect();
    Err(Error::new(ErrorKind::Config, format!("the {what} name {shown:?} {problem}")))
}
