//! Leases that are renewed while someone holds SQLite's write lock.
//!
//! The instance cannot update its row then, so it keeps an empty file beside the database whose
//! modification time is the end of its lease. Others look for that before they take its messages.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ferrybus_core::{Error, ErrorKind, Result};

pub(super) struct Heartbeats {
    database: PathBuf,
}

fn failed(cause: io::Error) -> Error {
    let text = format!("cannot keep a lease beside the database: {cause}");
    Error::new(ErrorKind::Unavailable, text).with_source(cause)
}

impl Heartbeats {
    pub fn beside(database: &str) -> Result<Self> {
        // Processes may reach one file by different links.
        Ok(Self { database: fs::canonicalize(database).map_err(failed)? })
    }

    fn path(&self, owner: i64) -> PathBuf {
        let mut path = self.database.clone().into_os_string();
        path.push(format!("-lease-{owner}"));
        path.into()
    }

    pub fn renew(&self, owner: i64, lease: Duration) -> Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(self.path(owner));
        file.and_then(|file| file.set_modified(SystemTime::now() + lease)).map_err(failed)
    }

    pub fn is_alive(&self, owner: i64) -> bool {
        let end = fs::metadata(self.path(owner)).and_then(|file| file.modified());
        end.is_ok_and(|end| end > SystemTime::now())
    }

    pub fn remove(&self, owner: i64) {
        // Mostly there is none, and one that stays has no effect once its time has passed.
        let _ = fs::remove_file(self.path(owner));
    }
}
