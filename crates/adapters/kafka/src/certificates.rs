//! Follows a rotation of the certificate files.
//!
//! librdkafka loads certificates once for each client, and reconnects by itself. So each new client
//! gets the latest files, and an old one is replaced once they have changed and a connection fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybus_adapter_kit::{Pems, TlsFiles};
use ferrybus_core::Result;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::producer::BaseProducer;

use crate::errors::failed;
use crate::threads::Detached;

/// librdkafka reports a failure that goes on only once in 30 s.
const FAILURE_LASTS: Duration = Duration::from_secs(40);

/// The files of one adapter, which all its clients share.
pub(crate) struct Certificates {
    files: TlsFiles,
    /// For a client that has TLS and no broker, and so only loads the files.
    trial: ClientConfig,
    versions: Mutex<Versions>,
    failed_at: Mutex<Option<Instant>>,
}

struct Versions {
    usable: Arc<Pems>,
    /// It is kept so that it is not tried at each look.
    refused: Option<Pems>,
}

fn with_pems(mut config: ClientConfig, pems: &Pems) -> ClientConfig {
    if let Some(ca) = &pems.ca {
        config.set("ssl.ca.pem", ca);
    }
    if let Some((certificate, key)) = &pems.identity {
        config.set("ssl.certificate.pem", certificate).set("ssl.key.pem", key);
    }
    config
}

impl Certificates {
    /// The first contents get no trial, so that a bad file fails the first client.
    pub fn new(files: TlsFiles, properties: &BTreeMap<String, String>) -> Result<Arc<Self>> {
        let mut trial = ClientConfig::new();
        trial.set("security.protocol", "ssl");
        for (property, value) in properties.iter().filter(|(name, _)| name.starts_with("ssl.")) {
            trial.set(property, value);
        }
        let versions = Mutex::new(Versions { usable: Arc::new(files.read()?), refused: None });
        Ok(Arc::new(Self { files, trial, versions, failed_at: Mutex::default() }))
    }

    pub fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    /// The certificates for a new client.
    pub fn load(self: &Arc<Self>) -> Loaded {
        Loaded { certificates: self.clone(), pems: self.latest() }
    }

    /// While a file is missing or half-written, this is the last usable version.
    fn latest(&self) -> Arc<Pems> {
        let mut versions = self.versions.lock();
        match self.files.read() {
            Ok(pems) if pems == *versions.usable || versions.refused.as_ref() == Some(&pems) => {}
            Ok(pems) => match with_pems(self.trial.clone(), &pems)
                .create::<BaseProducer>()
                .map(Detached::new)
            {
                Ok(_) => *versions = Versions { usable: Arc::new(pems), refused: None },
                Err(cause) => {
                    tracing::warn!(error = %failed(cause), "cannot use the new certificate files");
                    versions.refused = Some(pems);
                }
            },
            Err(error) => tracing::debug!(%error, "cannot read the certificate files again"),
        }
        versions.usable.clone()
    }
}

/// The version of the files that one client has.
#[derive(Clone)]
pub(crate) struct Loaded {
    certificates: Arc<Certificates>,
    pems: Arc<Pems>,
}

impl Loaded {
    pub fn add_to(&self, config: &ClientConfig) -> ClientConfig {
        with_pems(config.clone(), &self.pems)
    }

    /// One client's failure counts for all, since some hear of their own only by a timeout.
    pub fn note_connection_failure(&self) {
        *self.certificates.failed_at.lock() = Some(Instant::now());
    }

    /// Whether the client is to be replaced. It reads the files only after a recent failure.
    pub fn is_outdated(&self) -> bool {
        let failed_at = *self.certificates.failed_at.lock();
        failed_at.is_some_and(|at| at.elapsed() < FAILURE_LASTS)
            && self.certificates.latest() != self.pems
    }
}
