//! Small documents in a store with conditional writes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::adapter::{GroupRecords, async_trait};
use ferrybus_core::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const RECORDS: &str = "records";
const MOST_TRIES: u64 = 20;

/// One group's small documents for one topic, such as a bucket of a key-value store.
///
/// The keys are `records` and `owners`. A missing store returns `NotFound`. Calls may overlap, and
/// each must end by itself. A write that is dropped or fails may have taken effect or not.
#[async_trait]
pub trait VersionedStore: Send + Sync + 'static {
    /// The value and its version. It sees every write that had returned before the call.
    async fn get(&self, key: &str) -> Result<Option<(Bytes, u64)>>;

    /// Stores the value if the key still has this version, or has no value where that is `None`.
    /// Returns whether it did. The key then has a version that it never had before.
    async fn compare_and_set(&self, key: &str, version: Option<u64>, value: Bytes) -> Result<bool>;
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    content: T,
}

async fn read<T: DeserializeOwned + Default>(
    store: &dyn VersionedStore,
    key: &str,
) -> Result<(T, Option<u64>)> {
    let Some((json, version)) = store.get(key).await? else { return Ok((T::default(), None)) };
    let unreadable = |why| Error::new(ErrorKind::Format, format!("cannot read `{key}`: {why}"));
    match serde_json::from_slice::<Document<T>>(&json) {
        Ok(Document { format: FORMAT, content }) => Ok((content, Some(version))),
        Ok(Document { format, .. }) => {
            Err(unreadable(format!("format {format} needs a newer ferrybus")))
        }
        Err(cause) => Err(unreadable(cause.to_string())),
    }
}

/// Changes a document, and starts again whenever someone else wrote it in between.
pub(crate) async fn update<T: Serialize + DeserializeOwned + Default, R>(
    store: &dyn VersionedStore,
    key: &str,
    mut change: impl FnMut(&mut T) -> Result<R>,
) -> Result<R> {
    for tries in 1..=MOST_TRIES {
        let (mut content, version) = read(store, key).await?;
        let outcome = change(&mut content)?;
        let json = serde_json::to_vec(&Document { format: FORMAT, content });
        let json = json.expect("a document holds only numbers and strings");
        if store.compare_and_set(key, version, json.into()).await? {
            return Ok(outcome);
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..=10 * tries))).await;
    }
    Err(Error::new(ErrorKind::Unavailable, format!("too many instances write `{key}` at once")))
}

/// A group's [`GroupRecords`], as one document.
pub struct StoredRecords(pub Arc<dyn VersionedStore>);

#[async_trait]
impl GroupRecords for StoredRecords {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        Ok(read(&*self.0, RECORDS).await?.0)
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let apply = |records: &mut BTreeMap<String, String>| {
            for (name, value) in changes {
                match value {
                    Some(value) => records.insert(name.clone(), value.clone()),
                    None => records.remove(name),
                };
            }
            Ok(())
        };
        update(&*self.0, RECORDS, apply).await
    }
}
