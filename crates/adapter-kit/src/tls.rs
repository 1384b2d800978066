//! The URL options that name a CA and a client certificate.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use ferrybus_core::adapter::{BrokerUrl, errors};
use ferrybus_core::{Error, Result};

const CERTIFICATE: &str = "CERTIFICATE";

/// The paths of PEM files, whose contents may change while a bus runs.
#[derive(Clone, Default)]
pub struct TlsFiles {
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// What the files held when they were read.
#[derive(Default, PartialEq, Eq)]
pub struct Pems {
    /// From `tls_ca`.
    pub ca: Option<String>,
    /// From `tls_cert` and `tls_key`.
    pub identity: Option<(String, String)>,
}

impl TlsFiles {
    /// Takes the options, which only a URL with the `secure` scheme may have, and checks their files.
    pub fn take(url: &mut BrokerUrl, secure: &str) -> Result<Self> {
        let mut take = |option| match url.take::<PathBuf>(option)? {
            Some(_) if url.scheme() != secure => {
                Err(refusal(option, format_args!("it needs `{secure}://`")))
            }
            // The process may change its working directory before the next read.
            path => Ok(path.map(|path| std::path::absolute(&path).unwrap_or(path))),
        };
        let files =
            Self { ca: take("tls_ca")?, certificate: take("tls_cert")?, key: take("tls_key")? };
        files.read().map(|_| files)
    }

    /// Whether the URL names no file.
    pub fn is_empty(&self) -> bool {
        self.ca.is_none() && self.certificate.is_none()
    }

    /// Reads the files as they are now. It blocks.
    pub fn read(&self) -> Result<Pems> {
        let read = |option, path: &Option<PathBuf>, label| {
            path.as_deref().map(|path| read_pem(option, path, label)).transpose()
        };
        let ca = read("tls_ca", &self.ca, CERTIFICATE)?;
        let certificate = read("tls_cert", &self.certificate, CERTIFICATE)?;
        match (certificate, read("tls_key", &self.key, "PRIVATE KEY")?) {
            (Some(_), None) | (None, Some(_)) => {
                Err(errors::bad_url("`tls_cert` and `tls_key` go together"))
            }
            (certificate, key) => Ok(Pems { ca, identity: certificate.zip(key) }),
        }
    }
}

fn refusal(option: &str, why: impl Display) -> Error {
    errors::bad_url(format_args!("option `{option}`: {why}"))
}

fn read_pem(option: &str, path: &Path, label: &str) -> Result<String> {
    // The path is not shown, since the option may hold a key in place of its path.
    let text = std::fs::read_to_string(path).map_err(|cause| {
        refusal(option, format_args!("cannot read its file: {cause}")).with_source(cause)
    })?;
    match text.contains(&format!("{label}-----")) && !text.contains("ENCRYPTED") {
        true => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        false => Err(refusal(option, format_args!("its file has no unencrypted {label} in PEM"))),
    }
}
