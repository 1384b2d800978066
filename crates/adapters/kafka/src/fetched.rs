//! Turns the records that librdkafka has fetched into deliveries.

use std::time::{Duration, Instant};

use ferrybus_core::FailureRecord;
use ferrybus_core::adapter::{Delivery, Demand, Lease, LeaseState, Receipt, ladder};
use rdkafka::Message as _;

use crate::group::{Assignment, Group, Partition};
use crate::wire::{self, RETRY_TRAILER};

/// A queue wakes its reader only when it stops being empty, and a poll that serves an internal
/// event looks like an empty queue. So an idle reader looks again this often.
const IDLE_POLL: Duration = Duration::from_millis(50);
/// How many records one partition may skip or set aside before the others get their turn.
const SKIPS_PER_TURN: usize = 4096;

/// A receipt's source is the assignment's generation, then the partition's place in it.
fn source(generation: u32, place: usize) -> u64 {
    u64::from(generation) << 32 | place as u64
}

pub(crate) fn partition_of(
    assignment: &mut Assignment,
    receipt: Receipt,
) -> Option<&mut Partition> {
    let is_current = receipt.source() >> 32 == u64::from(assignment.generation);
    assignment.partitions.get_mut(receipt.source() as u32 as usize).filter(|_| is_current)
}

/// Takes what has been fetched. Returns when to look again.
pub(crate) fn gather(
    group: &Group,
    demand: &mut Demand,
    deliveries: &mut Vec<Delivery>,
) -> Instant {
    let now = Instant::now();
    let mut again = now + IDLE_POLL;
    let mut assignment = group.assignment.lock();
    let Some(held) = assignment.as_mut().filter(|held| held.lease.state() == LeaseState::Held)
    else {
        return again;
    };
    let count = held.partitions.len();
    for _ in 0..count {
        if !demand.is_open() {
            break;
        }
        held.turn = (held.turn + 1) % count;
        let (partition, source) =
            (&mut held.partitions[held.turn], source(held.generation, held.turn));
        while demand.is_open() {
            match next(group, partition, source, &held.lease, now) {
                Ok(delivery) => {
                    demand.take(&delivery.message);
                    deliveries.push(delivery);
                    held.outstanding += 1;
                }
                Err(until) => {
                    again = again.min(until.unwrap_or(again));
                    break;
                }
            }
        }
    }
    again
}

/// The partition's next delivery, or else when it is known to have one.
fn next(
    group: &Group,
    partition: &mut Partition,
    source: u64,
    lease: &Lease,
    now: Instant,
) -> Result<Delivery, Option<Instant>> {
    if let Some(delivery) = partition.waiting.take_due(now) {
        if partition.waiting.is_low() {
            group.set_paused(partition, false);
        }
        return Ok(delivery);
    }
    for _ in 0..SKIPS_PER_TURN {
        let due = partition.waiting.next_due();
        if partition.waiting.is_full() {
            group.set_paused(partition, true);
            return Err(due);
        }
        let Some(record) = partition.queue.poll(Duration::ZERO) else {
            if partition.progress.is_due_for_review(now)
                && let Some(consumer) = group.consumer()
            {
                partition.progress.review(&consumer);
            }
            return Err(due);
        };
        let record = record.map_err(|cause| {
            group.report(cause);
            due
        })?;
        let offset = record.offset() as u64;
        if partition.progress.offsets.next_offset().is_some_and(|next| next < offset)
            && let Some(consumer) = group.consumer()
        {
            partition.progress.jump_to(&consumer, offset);
        }
        if !partition.progress.offsets.deliver(offset) {
            partition.progress.changed = true;
            continue;
        }
        let deliver = |message| {
            let mut delivery = Delivery::new(
                Receipt::new(source, offset),
                lease.clone(),
                partition.progress.input.topic,
                message,
            );
            let place = (partition.progress.number as u64) << 1
                | u64::from(partition.progress.input.is_source);
            delivery.position = Some(place.reverse_bits() ^ offset);
            delivery
        };
        if !partition.progress.input.is_ladder {
            return Ok(deliver(wire::read(&record, |bytes| {
                wire::share(&mut partition.spare, bytes)
            })));
        }
        let (message, [failure, leaves_at]) =
            wire::take_trailer(wire::read(&record, bytes::Bytes::copy_from_slice), RETRY_TRAILER);
        let mut delivery = deliver(message);
        delivery.failure = failure.and_then(|json| FailureRecord::decode(&json).ok()).map(Box::new);
        let wait = ladder::remaining(
            partition.progress.number as usize,
            wire::parse(leaves_at).unwrap_or(0),
        );
        if wait.is_zero() && due.is_none() {
            return Ok(delivery);
        }
        partition.waiting.push(delivery, Instant::now() + wait);
    }
    Err(Some(now))
}
