use std::fmt;

/// Something that an adapter must do.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rule {
    /// Its name in `docs/adapter-rules.md`.
    pub name: &'static str,
    /// Where in the adapter to look.
    pub method: &'static str,
    /// What it demands.
    pub text: &'static str,
    /// How adapters usually break it.
    pub likely_cause: &'static str,
    /// The cases that report it. `AREA::` stands for those of an area that no other rule names.
    pub cases: &'static [&'static str],
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, method, text, likely_cause, .. } = self;
        write!(f, "  rule {name}: {text}\n  look in: {method}\n  likely cause: {likely_cause}")
    }
}
