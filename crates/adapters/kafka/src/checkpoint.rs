//! What a commit's metadata and a durable mark say about a group's place. It does no I/O.
//!
//! An offset means something only in the topic that it was taken from, and a list of finished
//! records only beside the offset that it counts from. So a checkpoint names both.

use ferrybus_core::adapter::OffsetTracker;

const MARK: &str = "ferrybus2";
/// How the tracker's own text starts. By itself, that is format 1, which names neither.
const TRACKER_MARK: &str = "ferrybus1";
/// A broker's default limit on a commit's metadata is 4096.
const RUNS_BYTES: usize = 3900;

/// Tells a topic from one of the same name that came before it, or is in another cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TopicId {
    pub cluster: u64,
    /// It is 0 where the broker does not tell.
    pub topic: u64,
}

impl TopicId {
    pub fn replaces(self, earlier: Self) -> bool {
        self.cluster == earlier.cluster
            && self.topic != earlier.topic
            && self.topic.min(earlier.topic) != 0
    }
}

/// Where a group goes on in a partition.
pub(crate) enum Place {
    /// The group has never read it.
    Unknown,
    /// What the group has read was an earlier topic of this name.
    Replaced,
    At(OffsetTracker),
}

struct Checkpoint<'a> {
    offset: u64,
    id: TopicId,
    runs: &'a str,
}

impl<'a> Checkpoint<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut words = text.strip_prefix(MARK)?.strip_prefix(' ')?.splitn(4, ' ');
        let mut number = |radix| u64::from_str_radix(words.next()?, radix).ok();
        let (offset, id) = (number(10)?, TopicId { cluster: number(16)?, topic: number(16)? });
        Some(Self { offset, id, runs: words.next().unwrap_or_default() })
    }

    fn resume(&self) -> Place {
        let text = format!("{TRACKER_MARK} {}", self.runs);
        Place::At(OffsetTracker::resume(self.offset, text.trim_end()))
    }
}

/// The offset to commit and its checkpoint, once the tracker knows where it is.
pub(crate) fn write(tracker: &OffsetTracker, id: TopicId) -> Option<(u64, String)> {
    let (offset, runs) = (tracker.watermark()?, tracker.checkpoint(RUNS_BYTES));
    let runs = runs.strip_prefix(TRACKER_MARK).unwrap_or_default();
    Some((offset, format!("{MARK} {offset} {:x} {:x}{runs}", id.cluster, id.topic)))
}

/// A mirroring tool or an operator may have moved the commit, and kept its metadata.
pub(crate) fn of_commit(offset: u64, metadata: &str, id: TopicId) -> Place {
    match Checkpoint::parse(metadata) {
        Some(it) if it.offset == offset && id.replaces(it.id) => Place::Replaced,
        Some(it) if it.offset == offset && id.cluster == it.id.cluster => it.resume(),
        _ => Place::At(OffsetTracker::resume(offset, metadata)),
    }
}

/// A mirror of a mark is of no use, since nothing has translated its offset.
pub(crate) fn of_mark(mark: Option<&str>, id: TopicId) -> Place {
    match mark.and_then(Checkpoint::parse).filter(|it| it.id.cluster == id.cluster) {
        Some(it) if id.replaces(it.id) => Place::Replaced,
        Some(it) => it.resume(),
        None => Place::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: TopicId = TopicId { cluster: 0xa, topic: 0xb };
    const STORED: &str = "ferrybus2 10 a b 1+2";

    /// Which of the next three records are delivered.
    fn delivered(place: Place) -> Option<[bool; 3]> {
        let Place::At(mut tracker) = place else { return None };
        let first = tracker.watermark()?;
        Some([0, 1, 2].map(|step| tracker.deliver(first + step)))
    }

    #[test]
    fn both_formats_open() {
        for metadata in ["ferrybus1 1+2", STORED] {
            assert_eq!(delivered(of_commit(10, metadata, ID)), Some([true, false, false]));
        }
        assert_eq!(
            write(&OffsetTracker::resume(10, "ferrybus1 1+2"), ID),
            Some((10, STORED.to_owned()))
        );
    }

    #[test]
    fn a_checkpoint_holds_only_for_its_own_offset_and_topic() {
        let (mirror, recreated) = (TopicId { cluster: 1, topic: 2 }, TopicId { topic: 2, ..ID });
        assert_eq!(delivered(of_commit(7, STORED, ID)), Some([true; 3]));
        assert_eq!(delivered(of_commit(10, STORED, mirror)), Some([true; 3]));
        assert!(matches!(of_commit(10, STORED, recreated), Place::Replaced));
        assert!(matches!(of_mark(Some(STORED), recreated), Place::Replaced));
        assert!(matches!(of_mark(Some(STORED), mirror), Place::Unknown));
    }
}
