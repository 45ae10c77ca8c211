//! Loading a certificate and its key.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_rustls::pki_types::pem::{self, PemObject};
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::{TlsAcceptor, rustls};

use crate::ListenerConfig;

const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("give both tls_cert and tls_key, or neither")]
    Incomplete,
    #[error("cannot read {0:?}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    /// The parser's own message may quote the file, which may be a key.
    #[error("{0:?} holds no {1} in PEM form")]
    NotPem(PathBuf, &'static str),
    #[error("the certificate and the key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

fn parse<T>(
    path: &Path,
    what: &'static str,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> Result<T, TlsError> {
    let read = std::fs::metadata(path).and_then(|file| match file.is_file() && file.len() <= FILE_BYTES_MAX {
        true => std::fs::read(path),
        false => Err(std::io::Error::other("it is not a regular file of up to 1 MiB")),
    });
    let bytes = read.map_err(|cause| TlsError::Unreadable(path.into(), cause))?;
    parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)).map_err(|_| TlsError::NotPem(path.into(), what))
}

pub fn load(config: &ListenerConfig) -> Result<Option<TlsAcceptor>, TlsError> {
    let (certificate, key) = match (&config.tls_cert, &config.tls_key) {
        (Some(certificate), Some(key)) => (certificate, key),
        (None, None) => return Ok(None),
        _ => return Err(TlsError::Incomplete),
    };
    let chain = parse(certificate, "certificate", |bytes| {
        CertificateDer::from_pem_slice(bytes).and(CertificateDer::pem_slice_iter(bytes).collect())
    })?;
    let key = parse(key, "private key", PrivateKeyDer::from_pem_slice)?;
    let builder = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let mut server = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    server.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some(Arc::new(server).into()))
}
