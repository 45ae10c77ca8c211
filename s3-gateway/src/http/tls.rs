//! Loading a certificate and its key, and the certificates to trust.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::{TlsAcceptor, TlsConnector, rustls};

use crate::config::ListenerConfig;

const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("give both tls_cert and tls_key, or neither")]
    Incomplete,
    #[error("cannot read {0:?}: {1}")]
    Unreadable(PathBuf, io::Error),
    /// The parser's own message is left out, since it may quote the file, which may be a key.
    #[error("{0:?} holds no {1} in PEM form")]
    NotPem(PathBuf, &'static str),
    #[error("the certificate and the key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

/// Reads a listener's certificate and key. Returns `None` for a listener without TLS.
pub fn load(config: &ListenerConfig) -> Result<Option<TlsAcceptor>, TlsError> {
    let (chain_path, key_path) = match (&config.tls_cert, &config.tls_key) {
        (Some(chain_path), Some(key_path)) => (chain_path, key_path),
        (None, None) => return Ok(None),
        _ => return Err(TlsError::Incomplete),
    };
    let chain = load_chain(chain_path)?;
    let key = load_key(key_path)?;
    let mut server = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    server.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Some(Arc::new(server).into()))
}

/// The client's side of TLS. It trusts the certificates in this file, or without one the system's.
pub fn connector(authorities: Option<&Path>) -> Result<TlsConnector, TlsError> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(path) => load_chain(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let client = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(client).into())
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn load_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let text = read_pem(path)?;
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&text).collect();
    match chain {
        Ok(chain) if !chain.is_empty() => Ok(chain),
        _ => Err(TlsError::NotPem(path.into(), "certificate")),
    }
}

fn load_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    let text = read_pem(path)?;
    PrivateKeyDer::from_pem_slice(&text).map_err(|_| TlsError::NotPem(path.into(), "private key"))
}

/// Reads a file's text, without the byte order mark that some editors put first.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, TlsError> {
    let bytes = read_small_file(path).map_err(|cause| TlsError::Unreadable(path.into(), cause))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(text.to_vec())
}

fn read_small_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = std::fs::metadata(path)?;
    // Anything else could block the reactor, or never end.
    if !file.is_file() || file.len() > FILE_BYTES_MAX {
        return Err(io::Error::other("it is not a regular file of up to 1 MiB"));
    }
    std::fs::read(path)
}
