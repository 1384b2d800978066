//! TLS through rustls, with a provider that is named, since a program may have two.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrybus_core::adapter::{BrokerUrl, errors::bad_url};
use ferrybus_core::{Error, ErrorKind, Result};
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{AlertDescription, ClientConfig, ConfigBuilder, RootCertStore};

use crate::tls::{Pems, TlsFiles};

/// Gives each new connection the certificate files as they are at that moment.
pub struct TlsClient {
    files: TlsFiles,
    has_connected: AtomicBool,
}

impl TlsClient {
    /// With no CA among the files, it trusts the system's.
    pub fn new(files: TlsFiles) -> Self {
        Self { files, has_connected: AtomicBool::new(false) }
    }

    /// Takes the URL's [options](TlsFiles::take). It returns `None` unless the scheme is `secure`.
    pub fn take(url: &mut BrokerUrl, secure: &str) -> Result<Option<Self>> {
        let files = TlsFiles::take(url, secure)?;
        Ok((url.scheme() == secure).then(|| Self::new(files)))
    }

    /// Settings that accept no server, for a client that would otherwise turn TLS on by itself.
    pub fn trusting_nobody() -> ClientConfig {
        builder(RootCertStore::empty()).with_no_client_auth()
    }

    /// Reads the files, and runs `open`. That must include the login, since in TLS 1.3 a server
    /// refuses a client's certificate after the handshake.
    ///
    /// Once a connection has been made, a bad file or a refused certificate is a temporary error,
    /// because a rotation may be under way. It is cancel-safe if `open` is.
    pub async fn connect<T, F>(&self, open: impl FnOnce(Arc<ClientConfig>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let temporary_on_reconnect = |error: Error| match self.has_connected.load(Ordering::Relaxed)
        {
            true => error.with_kind(ErrorKind::Unavailable),
            false => error,
        };
        let files = self.files.clone();
        let loading = tokio::task::spawn_blocking(move || client_config(&files.read()?));
        let config = loading.await.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, cause.to_string()).with_source(cause)
        })?;
        match open(Arc::new(config.map_err(temporary_on_reconnect)?)).await {
            Ok(connection) => {
                self.has_connected.store(true, Ordering::Relaxed);
                Ok(connection)
            }
            Err(error) if is_certificate_error(&error) => Err(temporary_on_reconnect(error)),
            Err(error) => Err(error),
        }
    }
}

/// Whether this error, or one of its sources, says that one side refused the other's certificate.
pub fn is_certificate_error(error: &(dyn std::error::Error + 'static)) -> bool {
    use AlertDescription::*;
    // An I/O error's `source` skips the error that it wraps.
    let chain =
        std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
            Some(error) => error.get_ref().map(|inner| inner as _),
            None => error.source(),
        });
    chain.filter_map(|error| error.downcast_ref()).any(|error| {
        matches!(
            error,
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::NoCertificatesPresented
                | rustls::Error::AlertReceived(
                    BadCertificate
                        | CertificateExpired
                        | CertificateRequired
                        | CertificateRevoked
                        | CertificateUnknown
                        | NoCertificate
                        | UnknownCA
                        | UnsupportedCertificate
                )
        )
    })
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().map_err(|cause| {
        bad_url(format_args!("a certificate is damaged: {cause}")).with_source(cause)
    })
}

fn builder(roots: RootCertStore) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
        .with_root_certificates(roots)
}

/// A private CA replaces the system's.
fn client_config(pems: &Pems) -> Result<ClientConfig> {
    let unusable = |cause: rustls::Error| bad_url(&cause).with_source(cause);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &pems.ca {
        Some(pem) => certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(bad_url(
            "no CA's certificate can be read; install the system's, or give `tls_ca`",
        ));
    }
    let builder = builder(roots);
    let Some((chain, key)) = &pems.identity else { return Ok(builder.with_no_client_auth()) };
    // The parser's error is not kept, since it may hold a line of the key.
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| bad_url("option `tls_key`: the key is damaged"))?;
    builder.with_client_auth_cert(certificates(chain)?, key).map_err(unusable)
}
