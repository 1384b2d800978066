use crate::adapter::stable_hash;
use crate::{FailureKind, FailureRecord};

const SHOWN_BYTES: usize = 300;
const VARIES: char = '#';

/// What failures share when their reasons differ only in ids or numbers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cause {
    id: String,
    kind: FailureKind,
    pattern: String,
}

impl Cause {
    /// The cause of a record's last failure.
    pub fn of(failure: &FailureRecord) -> Self {
        let (kind, pattern) = (failure.kind(), pattern(failure.reason()));
        let hash = stable_hash(kind.as_str().as_bytes().iter().chain(pattern.as_bytes()));
        let pattern = pattern[..pattern.floor_char_boundary(SHOWN_BYTES)].to_owned();
        Self { id: format!("{:012x}", hash >> 16), kind, pattern }
    }

    /// What [`Filter::cause`](crate::Filter::cause) takes. A later release may give other ids.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The kind of failure.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// The start of the reason, with `#` for each id or number.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }
}

fn pattern(reason: &str) -> String {
    let in_word = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '@');
    let mut pattern = String::with_capacity(reason.len());
    for piece in reason.split_inclusive(|c| !in_word(c)) {
        let word = piece.trim_end_matches(|c| !in_word(c));
        if word.contains(|c: char| c.is_ascii_digit() || c == '@') {
            // An amount, an address or a list is one thing, however many parts it has.
            let before = pattern.trim_end_matches(['.', ',', ':', '/', '+', ' ']);
            match before.ends_with(VARIES) {
                true => pattern.truncate(before.len()),
                false => pattern.push(VARIES),
            }
            pattern += &piece[word.len()..];
        } else {
            pattern += piece;
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::pattern;

    #[test]
    fn ids_and_numbers_are_left_out() {
        for (reason, expected) in [
            ("order 0198c2de-dead-beef-8abc-aaaaaaaaaaaa not found", "order # not found"),
            ("customer `cus_Nf3x` owes -1,250.00 €", "customer `#` owes # €"),
            ("no answer from 10.0.0.7:5432 in 30ms.", "no answer from # in #."),
            ("rows [1, 2, 3] at 2026-01-31T08:00:00+01:00", "rows [#] at #"),
            ("no mailbox for ann@example.org", "no mailbox for #.org"),
            ("missing field `total`", "missing field `total`"),
        ] {
            assert_eq!(pattern(reason), expected);
        }
    }
}
