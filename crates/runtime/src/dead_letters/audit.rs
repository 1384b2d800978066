//! The record of who changed which dead letters.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrybus_core::adapter::async_trait;
use ferrybus_core::{Error, ErrorKind, Result};

/// Keeps audit records.
#[async_trait]
pub trait Audit: Send + Sync {
    /// Stores one durably. If that fails before a change, the change is not made.
    async fn record(&self, record: &AuditRecord) -> Result<()>;
}

/// What was begun or done to one batch of dead letters.
#[derive(Clone, Debug)]
pub struct AuditRecord(pub(super) String);

impl AuditRecord {
    /// One line of JSON. `docs/formats.md` has the fields.
    pub fn as_json(&self) -> &str {
        &self.0
    }
}

/// Appends audit records to a file, which several processes may share.
#[derive(Clone, Debug)]
pub struct AuditFile(Arc<Path>);

impl AuditFile {
    /// The file is made when there is a first record, for its owner alone: an edit's record has the payload.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into().into())
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file: File = options.create(true).append(true).open(&self.0)?;
        file.write_all(line.as_bytes())?;
        // A pipe or a terminal cannot be synced.
        if file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
    }
}

#[async_trait]
impl Audit for AuditFile {
    async fn record(&self, record: &AuditRecord) -> Result<()> {
        let (file, line) = (self.clone(), format!("{}\n", record.0));
        let written = tokio::task::spawn_blocking(move || file.append(&line)).await;
        written.unwrap_or_else(|cause| Err(cause.into())).map_err(|cause| {
            Error::new(
                ErrorKind::Other,
                format!("cannot write the audit file {:?}: {cause}", self.0),
            )
        })
    }
}
