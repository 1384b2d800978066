//! Files beside the journal, by which a fault changes what the handlers of every process do.

use std::fs::{File, remove_file};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::journal::Name;

pub struct Switches {
    outage: PathBuf,
    /// Empty until a handler has written its message's name there.
    killer: PathBuf,
    blamed: PathBuf,
}

impl Switches {
    pub fn beside(journal: &Path) -> Self {
        let [outage, killer, blamed] =
            ["outage", "killer", "blamed"].map(|it| journal.with_extension(it));
        Self { outage, killer, blamed }
    }

    pub fn files(self) -> [PathBuf; 3] {
        [self.outage, self.killer, self.blamed]
    }

    pub fn set_outage(&self, is_down: bool) -> Result<()> {
        Ok(if is_down { File::create(&self.outage).map(drop) } else { remove_file(&self.outage) }?)
    }

    pub fn is_outage(&self) -> bool {
        self.outage.exists()
    }

    pub fn arm_killer(&self) -> Result<()> {
        Ok(File::create(&self.killer).map(drop)?)
    }

    /// The killer is the first message of one ordered key to run once the switch is armed.
    pub fn is_killer(&self, name: Name) -> bool {
        let read = || std::fs::read(&self.killer).ok();
        let Some(known) = matches!(name, Name(true, 0, _)).then(read).flatten() else {
            return false;
        };
        let own = serde_json::to_vec(&name).expect("JSON");
        known == own || (known.is_empty() && std::fs::write(&self.killer, own).is_ok())
    }

    pub fn note_blame(&self) {
        File::create(&self.blamed).expect("room for a file");
    }

    pub fn is_killer_blamed(&self) -> bool {
        self.blamed.exists()
    }
}
