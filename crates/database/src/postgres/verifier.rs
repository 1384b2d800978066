//! The check of a server's certificate.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::ssl_mode::Mode;

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
pub(super) struct Verifier {
    pub mode: Mode,
    pub roots: RootCertStore,
    /// The roots as they are written, since a self-signed server shows one of them as its own.
    pub pinned: Vec<CertificateDer<'static>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= Mode::VerifyCa {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                algorithms,
            ) {
                // rustls has checked its dates by then, and objects that it is a CA's.
                Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                    if self.pinned.contains(certificate) => {}
                verified => verified?,
            }
            if self.mode == Mode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::pki_types::pem::PemObject;

    use super::*;

    #[test]
    fn a_self_signed_server_is_trusted_if_it_is_the_root_and_has_not_expired() {
        let own = CertificateDer::from_pem_file("fixtures/ca.pem").unwrap();
        let accepts = |pinned, year: u64| {
            let mut roots = RootCertStore::empty();
            roots.add(own.clone()).unwrap();
            let algorithms =
                rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
            let verifier = Verifier { mode: Mode::VerifyCa, roots, pinned, algorithms };
            let now = UnixTime::since_unix_epoch(Duration::from_secs((year - 1970) * 365 * 86_400));
            verifier.verify_server_cert(&own, &[], &"db".try_into().unwrap(), &[], now).is_ok()
        };
        let pinned = || vec![own.clone()];
        assert_eq!(
            [accepts(pinned(), 2030), accepts(pinned(), 2200), accepts(Vec::new(), 2030)],
            [true, false, false]
        );
    }
}
