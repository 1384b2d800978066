//! Errors that read the same on every broker.

use super::Resource;
use crate::{Error, ErrorKind, Topic};

/// The topic does not exist, and may not be created.
pub fn missing_topic(topic: &str) -> Error {
    let advice = "provision it, or drop the `provision` option from the URL";
    Error::new(ErrorKind::NotFound, format!("topic `{topic}` does not exist; {advice}"))
}

/// The group does not exist on this topic, and may not be created.
pub fn missing_group(topic: &str, group: &str) -> Error {
    let advice = "check both names and the URL's `namespace` and `alias`, or provision the group";
    Error::new(
        ErrorKind::NotFound,
        format!("group `{group}` does not exist on topic `{topic}`; {advice}"),
    )
}

/// As [`missing_group`], for a group that needs this resource.
pub fn missing_resource(topic: &str, group: &str, resource: &Resource) -> Error {
    missing_group(topic, group).context(format_args!("there is no {resource}"))
}

/// The topic exists with the ordering that `declared` does not have.
pub fn order_mismatch(declared: &Topic) -> Error {
    let (is, used) =
        if declared.is_ordered() { ("unordered", "ordered") } else { ("ordered", "unordered") };
    Error::new(
        ErrorKind::OrderMismatch,
        format!("topic `{declared}` is {is}, but is used here as {used}; use `Topic::{is}`"),
    )
}

/// No group would get the message.
pub fn no_group(topic: &str) -> Error {
    let advice = "start a consumer or provision a group first";
    Error::new(
        ErrorKind::NoGroup,
        format!("topic `{topic}` has no group, so the message would vanish; {advice}"),
    )
}

/// Someone else has replayed, discarded or claimed the dead letter.
pub fn taken(id: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("dead letter {id} was taken by someone else"))
}

/// As [`taken`], where the claim of an operator that died lasts this long.
pub fn claimed(id: &str, claim_life: std::time::Duration) -> Error {
    let advice = format!("if it is still listed, try again in {claim_life:?}");
    Error::new(ErrorKind::Conflict, format!("{}; {advice}", taken(id)))
}

/// A foreign queue has no place for a failure record.
pub fn foreign_import() -> Error {
    Error::new(
        ErrorKind::Config,
        "a foreign queue cannot take an import; import into an archive, and replay from there",
    )
}

/// A foreign dead letter does not say where it failed.
pub fn no_origin(id: &str) -> Error {
    let text =
        format!("dead letter {id} does not say where it came from; name a destination for replays");
    Error::new(ErrorKind::Config, text)
}

/// A foreign dead letter would be replayed into the queue that it is in.
pub fn replay_to_itself(name: &str) -> Error {
    let text = format!("a replay would go back into {name:?}; name another destination");
    Error::new(ErrorKind::Config, text)
}

/// The group has no place for its [records](super::GroupRecords).
pub fn missing_records(resource: &Resource) -> Error {
    let text = format!("there is no {resource}; provision the group to create it");
    Error::new(ErrorKind::NotFound, text)
}

/// The group was deleted under a running consumer. This is temporary: subscribing again creates
/// it, or says that it is missing.
pub fn group_deleted(topic: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the group was deleted from topic `{topic}`"))
}

/// As [`group_deleted`], for a [`Listener`](super::Listener).
pub fn listener_deleted(topic: &str) -> Error {
    let text = format!("topic `{topic}` was deleted, or the temporary subscription to it");
    Error::new(ErrorKind::Unavailable, text)
}

/// The operation needs the group to have no instance.
pub fn group_running(group: &str) -> Error {
    let advice = "stop every instance first, paused ones too";
    Error::new(ErrorKind::Conflict, format!("group `{group}` is running; {advice}"))
}

/// What a method that the adapter left out returns. `method` is written `Trait::method`.
pub fn unimplemented(method: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the adapter does not implement `{method}`"))
}

/// The URL cannot be used. `problem` must not repeat the URL, which may hold credentials.
pub fn bad_url(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, format!("bad URL: {problem}"))
}
