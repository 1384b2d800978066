//! Optional bytes as they are stored: their length as four big-endian bytes, and then the bytes.

/// The length that stands for no value.
const ABSENT: u32 = u32::MAX;

/// Whether [`put`] takes these bytes.
#[inline]
pub(crate) fn fits(field: Option<&[u8]>) -> bool {
    field.is_none_or(|bytes| bytes.len() < ABSENT as usize)
}

/// Adds a field at the end.
///
/// # Panics
/// If it is 4 GiB or longer.
#[inline]
pub fn put(packed: &mut Vec<u8>, field: Option<&[u8]>) {
    assert!(fits(field), "a field must be shorter than 4 GiB");
    packed.extend_from_slice(&field.map_or(ABSENT, |bytes| bytes.len() as u32).to_be_bytes());
    packed.extend_from_slice(field.unwrap_or_default());
}

/// Takes the first field off. The outer `None` means that it is cut short.
#[inline]
pub fn take<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let (length, tail) = rest.split_first_chunk()?;
    *rest = tail;
    match u32::from_be_bytes(*length) {
        ABSENT => Some(None),
        length => rest.split_off(..length as usize).map(Some),
    }
}
