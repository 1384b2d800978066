use std::fmt;

/// Something on a broker that provisioning creates, such as a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    kind: &'static str,
    name: String,
}

impl Resource {
    /// `kind` is the broker's own word for it.
    pub fn new(kind: &'static str, name: impl Into<String>) -> Self {
        Self { kind, name: name.into() }
    }

    /// What it is.
    pub fn kind(&self) -> &str {
        self.kind
    }

    /// Its name on the broker.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}
