//! Sending signed requests over a pool of connections.

use std::io::Read;
use std::sync::Arc;

use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, RustlsConnector};

use super::endpoint::{Addresses, ServerUrl};
use super::request::S3Request;
use super::response::S3Response;
use super::retry::with_retries;
use super::signer::Signer;
use super::socket::SocketConnector;
use crate::s3::config::Config;
use crate::s3::control;
use crate::s3::error::Error;

const IDLE_CONNECTIONS_MAX: usize = 1024;

/// Sends requests to one server, from any number of threads.
pub struct HttpClient {
    agent: ureq::Agent,
    server: ServerUrl,
    signer: Signer,
}

/// The certificates of the config's CA bundle, or without a bundle the system's.
fn trusted_certificates(config: &Config) -> Result<RootCerts, Error> {
    let Some(path) = &config.ca_bundle else {
        return Ok(RootCerts::PlatformVerifier);
    };
    let unreadable = |cause| Error::Config(format!("cannot read the CA bundle {path:?}: {cause}"));
    let pem = std::fs::read(path).map_err(unreadable)?;
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&pem) {
        if let Ok(PemItem::Certificate(certificate)) = item {
            certificates.push(certificate);
        }
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

fn new_agent(config: &Config) -> Result<ureq::Agent, Error> {
    let cryptography = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(trusted_certificates(config)?)
        .unversioned_rustls_crypto_provider(cryptography)
        .build();
    let settings = ureq::Agent::config_builder()
        // A token may name only the address that its request comes from, which a proxy would change.
        .proxy(None)
        .tls_config(tls)
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(IDLE_CONNECTIONS_MAX)
        .max_idle_connections_per_host(IDLE_CONNECTIONS_MAX)
        .build();
    let connector = SocketConnector {
        timeout: config.timeout,
    }
    .chain(RustlsConnector::default());
    Ok(ureq::Agent::with_parts(settings, connector, DefaultResolver::default()))
}

impl HttpClient {
    pub fn new(config: &Config) -> Result<Self, Error> {
        for (name, text) in [("access key", &config.access_key), ("region", &config.region)] {
            if !text.is_ascii() {
                return Err(Error::Config(format!("the {name} {text:?} is not ASCII")));
            }
        }
        Ok(Self {
            server: ServerUrl::parse(&config.endpoint)?,
            agent: new_agent(config)?,
            signer: Signer::new(config),
        })
    }

    /// This machine's address towards the server, and the server's address.
    pub fn addresses(&self) -> Result<Addresses, Error> {
        self.server.addresses().map_err(|cause| self.server.unanswered(cause))
    }

    fn sign(&self, request: &S3Request) -> Result<http::Request<()>, Error> {
        control::check()?;
        let url = self.server.join(&request.target);
        let unsignable = |cause| Error::Config(format!("cannot sign a request: {cause}"));
        self.signer.sign(request, &url).map_err(unsignable)
    }

    fn run(&self, request: http::Request<impl ureq::AsSendBody>) -> Result<S3Response<'_>, Error> {
        let response = self.agent.run(request).map_err(|cause| self.server.unanswered(cause))?;
        S3Response::accept(response, &self.server)
    }

    /// Signs a request, and sends it once.
    pub fn send_once(&self, request: &S3Request, body: &[u8]) -> Result<S3Response<'_>, Error> {
        let head = self.sign(request)?;
        if request.has_body() {
            return self.run(head.map(|()| body));
        }
        assert!(body.is_empty(), "only PUT and POST send a body");
        self.run(head)
    }

    /// As [`Self::send_once`], with a body of so many bytes that is read as it is sent.
    pub fn stream_once(&self, request: &S3Request, bytes: usize, body: &mut dyn Read) -> Result<S3Response<'_>, Error> {
        let head = self.sign(&request.clone().header("content-length", bytes))?;
        self.run(head.map(|()| ureq::SendBody::from_reader(body)))
    }

    /// Sends a request that has no body, and again after a transient failure.
    pub fn call(&self, request: &S3Request) -> Result<S3Response<'_>, Error> {
        with_retries(|| self.send_once(request, &[]))
    }
}
