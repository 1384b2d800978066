//! The evidence by which a message that kills the process is found, as the group records hold it.
//! It does no I/O.

mod presence;
mod records;

pub(super) use self::presence::{Caution, Evidence, Presence};
pub(super) use self::records::{
    Changes, CrashRecords, MOST_LISTED, MOST_OF_A_KIND, Note, ShortHash,
};
