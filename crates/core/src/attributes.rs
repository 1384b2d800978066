//! The header names of the CloudEvents attributes, and the trace context's two names.

use crate::Headers;

/// What the name of every attribute starts with.
pub const PREFIX: &str = "ce_";
/// The header with the message id.
pub const ID: &str = "ce_id";
/// The header with the event type.
pub const TYPE: &str = "ce_type";
/// The header with the event's version, in decimal.
pub const VERSION: &str = "ce_dataversion";
/// The header with the payload's media type.
pub const CONTENT_TYPE: &str = "content-type";
/// The header with the time after which a request is not handled.
pub const DEADLINE: &str = "ce_expirytime";
pub(crate) const SOURCE: &str = "ce_source";
pub(crate) const TIME: &str = "ce_time";
pub(crate) const CORRELATION_ID: &str = "ce_correlationid";
pub(crate) const CAUSATION_ID: &str = "ce_causationid";
pub(crate) const TRACEPARENT: &str = "ce_traceparent";
pub(crate) const TRACESTATE: &str = "ce_tracestate";
pub(crate) const SPEC_VERSION: &str = "ce_specversion";
/// CloudEvents requires a type, so a message published without one gets this.
pub(crate) const UNTYPED: &str = "ferrybus.untyped";

/// Tracing libraries use the name without the prefix, and CloudEvents the name with it.
#[doc(hidden)]
pub fn trace_field<'a>(headers: &'a Headers, attribute: &str) -> Option<&'a str> {
    headers.get_str(&attribute[PREFIX.len()..]).or_else(|| headers.get_str(attribute))
}

/// Sets the W3C trace context, under both of its names.
#[doc(hidden)]
pub fn set_trace(headers: &mut Headers, parent: &str, state: &str) {
    for (attribute, value) in [(TRACEPARENT, parent), (TRACESTATE, state)] {
        if !value.is_empty() {
            headers.set(attribute, Some(value.as_bytes()));
            headers.set(&attribute[PREFIX.len()..], Some(value.as_bytes()));
        }
    }
}
