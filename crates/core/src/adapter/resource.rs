use std::fmt;

/// Something on a broker that provisioning creates, such as a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    kind: &'static str,
    name: String,
    settings: Vec<(String, String)>,
}

impl Resource {
    /// `kind` is the broker's own word for it.
    pub fn new(kind: &'static str, name: impl Into<String>) -> Self {
        Self { kind, name: name.into(), settings: Vec::new() }
    }

    /// Adds the settings or arguments that it is created with.
    #[must_use]
    pub fn with_settings(
        mut self,
        settings: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Self {
        let settings = settings.into_iter();
        self.settings.extend(settings.map(|(name, value)| (name.to_string(), value.to_string())));
        self
    }

    /// What someone who creates it by hand must set, in the broker's own terms.
    pub fn settings(&self) -> &[(String, String)] {
        &self.settings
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
