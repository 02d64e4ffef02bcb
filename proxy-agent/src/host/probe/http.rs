//! An HTTP request, with or without TLS.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use http::{
    Request, StatusCode, header,
    uri::{Authority, PathAndQuery},
};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::PATIENCE;
use crate::util::crypto;

/// Succeeds on a status from 200 to 399, as a kubelet's probe does.
pub async fn get(
    backend: SocketAddr,
    (host, path): (Option<&Authority>, &PathAndQuery),
    uses_tls: bool,
) -> Result<()> {
    let request = Request::get(path.as_str())
        .header(header::HOST, host.map_or(backend.to_string(), Authority::to_string))
        .header(header::USER_AGENT, concat!("kube-ebpf-proxy/", env!("CARGO_PKG_VERSION")))
        .header(header::CONNECTION, "close")
        .body(String::new())?;
    let attempt = async {
        let stream = TcpStream::connect(backend).await?;
        if !uses_tls {
            return exchange(stream, request).await;
        }
        let config = ClientConfig::builder_with_provider(crypto::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth();
        let name = host.and_then(|host| ServerName::try_from(host.host().to_owned()).ok());
        let name = name.unwrap_or(backend.ip().into());
        exchange(TlsConnector::from(Arc::new(config)).connect(name, stream).await?, request).await
    };
    let status = timeout(PATIENCE, attempt).await.ok().context("no answer")??;
    ensure!((200..400).contains(&status.as_u16()), "status {status}");
    Ok(())
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> Result<StatusCode> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Dropping the response ends the connection, however long its body is.
    let status = async move { sender.send_request(request).await.map(|it| it.status()) };
    Ok(tokio::join!(status, connection).0?)
}

/// A check sends no secret and only asks for a sign of life. So it verifies nothing, like a
/// kubelet's probe.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto::provider().signature_verification_algorithms.supported_schemes()
    }
}
