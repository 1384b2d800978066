//! The event types that a group handles, as its records hold them. It does no I/O.
//!
//! An instance trusts what it has read for [`TRUSTED_FOR`], so that no message waits for a read. One
//! that adds a type waits as long before it consumes, so by then every other instance knows of it.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrybus_core::adapter::stable_hash;

pub(crate) const TRUSTED_FOR: Duration = Duration::from_secs(3);
/// Stands for every type, which a raw handler takes.
pub(crate) const ANY_TYPE: &str = "*";
const PREFIX: &str = "type-";

/// The value of a type's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// Other instances may not have read it yet.
    New,
    Handled,
    /// A message of an ordered topic has waited for it in vain, and no instance has announced it since.
    Abandoned,
}

impl Status {
    /// Each `handled` is unlike those before it, so that waits from before a redeploy do not count after it.
    fn value(self) -> String {
        match self {
            Self::New => "new".to_owned(),
            Self::Handled => format!("handled-{:08x}", fastrand::u32(..)),
            Self::Abandoned => "abandoned".to_owned(),
        }
    }

    /// A value from a later release counts as handled, which drops nothing.
    fn parse(value: &str) -> Self {
        let mut others = [Self::New, Self::Abandoned].into_iter();
        others.find(|status| status.value() == value).unwrap_or(Self::Handled)
    }
}

/// A type in one version. The name is hashed, since a broker's tags and labels are short and plain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TypeKey {
    pub name: u64,
    pub version: u32,
}

impl TypeKey {
    pub fn new(name: &str, version: u32) -> Self {
        Self { name: stable_hash(name.as_bytes()), version }
    }

    pub fn record_name(self) -> String {
        format!("{PREFIX}{:016x}-{}", self.name, self.version)
    }

    fn parse(record_name: &str) -> Option<Self> {
        let (name, version) = record_name.strip_prefix(PREFIX)?.split_once('-')?;
        Some(Self { name: u64::from_str_radix(name, 16).ok()?, version: version.parse().ok()? })
    }
}

/// Each type with its status, and a hash of its value.
#[derive(Debug, Default)]
pub(crate) struct HandledTypes(BTreeMap<TypeKey, (Status, u64)>);

impl HandledTypes {
    pub fn from_records(records: &BTreeMap<String, String>) -> Self {
        let read = |(name, value): (&String, &String)| {
            Some((TypeKey::parse(name)?, (Status::parse(value), stable_hash(value.as_bytes()))))
        };
        Self(records.iter().filter_map(read).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn status(&self, key: TypeKey) -> Option<Status> {
        self.0.get(&key).map(|(status, _)| *status)
    }

    /// A number that changes whenever one of these records is written anew.
    pub fn generation(&self, keys: &[TypeKey]) -> u64 {
        keys.iter().filter_map(|key| self.0.get(key)).fold(0, |sum, it| sum.wrapping_add(it.1))
    }

    /// Every recorded version of the type with this hashed name.
    pub fn versions(&self, name: u64) -> impl Iterator<Item = (TypeKey, Status)> {
        let all = TypeKey { name, version: 0 }..=TypeKey { name, version: u32::MAX };
        self.0.range(all).map(|(key, (status, _))| (*key, *status))
    }
}

/// The write that gives these types a status, or with none removes them.
pub(crate) fn changes(
    keys: impl IntoIterator<Item = TypeKey>,
    status: Option<Status>,
) -> BTreeMap<String, Option<String>> {
    let value = status.map(Status::value);
    keys.into_iter().map(|key| (key.record_name(), value.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_still_opens() {
        let stored = [
            ("type-491b422e3af0d9a5-1", "abandoned"),
            ("type-491b422e3af0d9a5-2", "handled-0badcafe"),
            ("type-491b422e3af0d9a5-3", "new"),
            ("mark-source-0", "7"),
        ];
        let records = stored.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let key = TypeKey::new("order-1", 1);
        let types = HandledTypes::from_records(&records);
        assert_eq!(
            Vec::from_iter(types.versions(key.name).map(|(key, status)| (key.version, status))),
            [(1, Status::Abandoned), (2, Status::Handled), (3, Status::New)]
        );
        assert_eq!(key.record_name(), stored[0].0);
    }
}
