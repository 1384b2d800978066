use std::fmt;

use crate::adapter::field;
use crate::{Error, ErrorKind, Result};

/// An ordered list of names with optional byte values. A name may repeat.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers {
    // One buffer, so that a message's headers cost one allocation.
    packed: Vec<u8>,
}

impl Headers {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty list with room for about this many bytes of names and values.
    pub fn with_capacity(bytes: usize) -> Self {
        Self { packed: Vec::with_capacity(bytes) }
    }

    /// Adds a header at the end.
    ///
    /// # Panics
    /// If the name or the value is 4 GiB or longer.
    #[inline]
    pub fn append(&mut self, name: &str, value: Option<&[u8]>) {
        self.append_entry(name.as_bytes(), value);
    }

    /// The name must come from a `str`, or from [`entries`](Self::entries).
    #[inline]
    pub(crate) fn append_entry(&mut self, name: &[u8], value: Option<&[u8]>) {
        // The value is checked before the name is written, so that a panic leaves the list whole.
        assert!(field::fits(value), "a header must be shorter than 4 GiB");
        field::put(&mut self.packed, Some(name));
        field::put(&mut self.packed, value);
    }

    /// Replaces every header of this name with one at the end.
    pub fn set(&mut self, name: &str, value: Option<&[u8]>) {
        if self.entries().any(|entry| entry.0 == name.as_bytes()) {
            *self = self.iter().filter(|header| header.0 != name).collect();
        }
        self.append(name, value);
    }

    /// The first value under this name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.entries().find_map(|(candidate, value)| value.filter(|_| candidate == name.as_bytes()))
    }

    /// The first value under this name, if it is UTF-8.
    pub fn get_str(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    /// Every header, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        // A name comes from a `str` in `append`, or was checked in `from_packed`.
        self.entries().map(|(name, value)| (str::from_utf8(name).unwrap_or_default(), value))
    }

    /// As [`iter`](Self::iter), without the cost of checking that each name is text.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let mut rest = self.packed.as_slice();
        std::iter::from_fn(move || take_entry(&mut rest))
    }

    /// The stored form: for each header the name and then the value, each behind its length as
    /// four big-endian bytes. A length of `0xFFFF_FFFF` stands for no value.
    pub fn as_packed(&self) -> &[u8] {
        &self.packed
    }

    /// Reads what [`as_packed`](Self::as_packed) gave.
    pub fn from_packed(packed: Vec<u8>) -> Result<Self> {
        let mut rest = packed.as_slice();
        while !rest.is_empty() {
            take_entry(&mut rest)
                .filter(|(name, _)| str::from_utf8(name).is_ok())
                .ok_or_else(|| Error::new(ErrorKind::Format, "the stored headers are damaged"))?;
        }
        Ok(Self { packed })
    }
}

#[inline]
fn take_entry<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((field::take(rest)??, field::take(rest)?))
}

impl<'a> FromIterator<(&'a str, Option<&'a [u8]>)> for Headers {
    fn from_iter<I: IntoIterator<Item = (&'a str, Option<&'a [u8]>)>>(headers: I) -> Self {
        let mut list = Self::with_capacity(256);
        for (name, value) in headers {
            list.append(name, value);
        }
        list
    }
}

impl fmt::Debug for Headers {
    // Values are left out: they often carry tokens.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn format_1_still_opens() {
        let stored = b"\0\0\0\x01a\0\0\0\x02hi\0\0\0\x01a\0\0\0\0\0\0\0\x01b\xff\xff\xff\xff";
        let headers = Headers::from_packed(stored.to_vec()).unwrap();
        let expected = [("a", Some(&b"hi"[..])), ("a", Some(b"")), ("b", None)];
        assert_eq!(headers.iter().collect::<Vec<_>>(), expected);
        assert_eq!(Headers::from_iter(expected).as_packed(), stored);
    }

    #[test]
    fn set_replaces_every_header_of_that_name() {
        let mut headers = Headers::from_iter([("a", Some(&b"1"[..])), ("b", None), ("a", None)]);
        headers.set("a", Some(b"2"));
        assert_eq!(headers.iter().collect::<Vec<_>>(), [("b", None), ("a", Some(&b"2"[..]))]);
    }

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn a_value_that_is_too_long_leaves_the_list_as_it_was() {
        // Its pages are never touched, so it takes no memory.
        let (mut headers, huge) = (Headers::new(), vec![0; u32::MAX as usize]);
        let appending = std::panic::AssertUnwindSafe(|| headers.append("a", Some(&huge)));
        assert!(std::panic::catch_unwind(appending).is_err());
        headers.append("b", Some(b"\xff"));
        assert_eq!(headers.iter().collect::<Vec<_>>(), [("b", Some(&b"\xff"[..]))]);
    }

    proptest! {
        #[test]
        fn a_list_survives_packing_and_a_cut_one_is_refused(list: Vec<(String, Option<Vec<u8>>)>) {
            let list: Vec<_> = list.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect();
            let mut packed = Headers::from_iter(list.clone()).as_packed().to_vec();
            let read = Headers::from_packed(packed.clone()).unwrap();
            prop_assert_eq!(read.iter().collect::<Vec<_>>(), list);
            if packed.pop().is_some() {
                prop_assert!(Headers::from_packed(packed).is_err());
            }
        }
    }
}
