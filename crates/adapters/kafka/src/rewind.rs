//! Moves a stopped group's commits back to a time.

use std::time::SystemTime;

use ferrybus_adapter_kit::permitted;
use ferrybus_core::adapter::{errors, unix_millis};
use ferrybus_core::{ErrorKind, Result};
use rdkafka::Offset;

use crate::checkpoint::Place;
use crate::client::Kafka;
use crate::group_view::{GroupView, PartitionView};
use crate::start::{commit_from_outside, offsets_at};
use crate::threads::blocking;

pub(crate) async fn to(kafka: &Kafka, topic: &str, group: &str, time: SystemTime) -> Result<()> {
    let view = GroupView::open(kafka, topic, group).await?;
    let rewinding = blocking(move || {
        let (consumer, wanted) = (view.standalone.consumer(), unix_millis(time) as i64);
        let targets = offsets_at(consumer, &view.partitions, Offset::Offset(wanted))?;
        let (mut starts, mut source_id) = (Vec::new(), None);
        for (partition, target) in view.read()?.into_iter().zip(targets.elements()) {
            // A group with no place reads from the start, and a partition with no later record stays.
            if let PartitionView {
                topic,
                number,
                id,
                is_source: true,
                place: Place::At(mut at),
                ..
            } = partition
                && let Offset::Offset(target) = target.offset()
            {
                at.rewind(target as u64);
                starts.push((topic, number, at));
                source_id = Some(id);
            }
        }
        let commit = |id| commit_from_outside(consumer, starts, id, view.records.as_ref());
        source_id.map_or(Ok(None), commit)
    });
    match rewinding.await {
        Err(error) if error.kind() == ErrorKind::Conflict => Err(errors::group_running(group)),
        Ok(Some(marks)) => permitted(marks.await.into_iter().collect::<Result<()>>()).map(drop),
        other => other.map(drop),
    }
}
