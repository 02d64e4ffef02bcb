//! Verifies the API server's certificate as kubectl does.
//!
//! Go trusts a certificate that is itself among the authorities. rustls refuses one if it is marked
//! as an authority's, as `openssl req -x509` marks it.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::Result;
use kube::Config;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use crate::util::crypto;

/// Each in DER.
type Certificates = Vec<Vec<u8>>;

#[derive(Debug)]
pub struct Authority {
    file: Option<PathBuf>,
    /// These serve while the file is missing or half written.
    first: (Certificates, Arc<WebPkiServerVerifier>),
}

pub fn certificates(bundle: &[u8]) -> Result<Certificates> {
    let blocks = pem::parse_many(bundle)?.into_iter();
    Ok(blocks.filter(|block| block.tag() == "CERTIFICATE").map(pem::Pem::into_contents).collect())
}

fn with_verifier(roots: Certificates) -> Result<(Certificates, Arc<WebPkiServerVerifier>)> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().map(|root| CertificateDer::from(&root[..])));
    Ok((
        roots,
        WebPkiServerVerifier::builder_with_provider(store.into(), crypto::provider()).build()?,
    ))
}

impl Authority {
    /// `None` if the system's authorities count, or nothing is verified.
    pub fn of(config: &Config) -> Result<Option<Self>> {
        let roots = config.root_cert.clone().filter(|_| !config.accept_invalid_certs);
        let file = config.root_cert_file.clone();
        roots.map(|roots| Ok(Self { file, first: with_verifier(roots)? })).transpose()
    }
}

impl ServerCertVerifier for Authority {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let read = |file| with_verifier(certificates(&fs::read(file)?)?);
        let current = self.file.as_ref().and_then(|file| read(file).ok());
        let (roots, verifier) = current.as_ref().unwrap_or(&self.first);
        match verifier.verify_server_cert(server, intermediates, name, ocsp, now) {
            // The dates are checked before the mark, so only the name is left.
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(cause.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && roots.iter().any(|root| root[..] == server[..]) =>
            {
                verify_server_name(&ParsedCertificate::try_from(server)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.first.1.verify_tls12_signature(message, server, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.first.1.verify_tls13_signature(message, server, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.first.1.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn self_signed(last_year: i32) -> Vec<u8> {
        let mut params = CertificateParams::new(["api.example".into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(last_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().to_vec()
    }

    #[test]
    fn a_self_signed_certificate_passes_only_if_it_is_trusted_current_and_of_that_name() {
        let [trusted, expired, stranger] = [4000, 2001, 4000].map(self_signed);
        let file = tempfile::NamedTempFile::new().unwrap();
        let first = with_verifier(vec![trusted.clone(), expired.clone()]).unwrap();
        let authority = Authority { file: Some(file.path().into()), first };
        let passes = |server: &[u8], name: &str| {
            let name = name.try_into().unwrap();
            authority.verify_server_cert(&server.into(), &[], &name, &[], UnixTime::now()).is_ok()
        };
        assert!(passes(&trusted, "api.example") && !passes(&trusted, "other.example"));
        assert!(!passes(&expired, "api.example") && !passes(&stranger, "api.example"));

        fs::write(&file, pem::encode(&pem::Pem::new("CERTIFICATE", stranger.clone()))).unwrap();
        assert!(passes(&stranger, "api.example") && !passes(&trusted, "api.example"));
    }
}
