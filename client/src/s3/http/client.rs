//! Sending signed requests over a pool of connections.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use kantele_placement::names::{CLUSTER_HEADER, FORWARDED_HEADER};
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, RustlsConnector};

use super::endpoint::{Addresses, ServerUrl};
use super::request::S3Request;
use super::response::S3Response;
use super::retry::with_retries;
use super::signer::Signer;
use super::socket::{IsGone, Patience, SocketConnector};
use crate::s3::config::Config;
use crate::s3::control;
use crate::s3::error::Error;

const IDLE_CONNECTIONS_MAX: usize = 1024;

/// Sends requests to one server, from any number of threads.
pub struct HttpClient {
    agent: ureq::Agent,
    server: ServerUrl,
    signer: Signer,
    /// The name of the server's cluster, once an answer has had one.
    cluster: OnceLock<String>,
    forwardings: AtomicU64,
    is_gone: Arc<OnceLock<IsGone>>,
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

fn new_agent(config: &Config, is_gone: Arc<OnceLock<IsGone>>) -> Result<ureq::Agent, Error> {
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
    let timeout = config.timeout;
    let connector = SocketConnector(Patience { timeout, is_gone }).chain(RustlsConnector::default());
    Ok(ureq::Agent::with_parts(settings, connector, DefaultResolver::default()))
}

impl HttpClient {
    pub fn new(config: &Config) -> Result<Self, Error> {
        for (name, text) in [("access key", &config.access_key), ("region", &config.region)] {
            if !text.is_ascii() {
                return Err(Error::Config(format!("the {name} {text:?} is not ASCII")));
            }
        }
        let is_gone = Arc::<OnceLock<_>>::default();
        Ok(Self {
            server: ServerUrl::parse(&config.endpoint)?,
            agent: new_agent(config, is_gone.clone())?,
            is_gone,
            signer: Signer::new(config),
            cluster: OnceLock::new(),
            forwardings: AtomicU64::new(0),
        })
    }

    /// The name of the cluster that the server is in, as far as its answers have said.
    pub fn cluster(&self) -> Option<&str> {
        self.cluster.get().map(String::as_str)
    }

    /// How many of the requests the server has passed on to another target.
    pub fn forwardings(&self) -> u64 {
        self.forwardings.load(Ordering::Relaxed)
    }

    /// Gives the requests that wait a way to learn that they wait in vain, unless they have one.
    pub fn watch_with(&self, make_watch: impl FnOnce() -> IsGone) {
        self.is_gone.get_or_init(make_watch);
    }

    fn note_cluster(&self, headers: &http::HeaderMap) {
        let Some(name) = headers.get(CLUSTER_HEADER) else {
            return;
        };
        self.cluster
            .get_or_init(|| String::from_utf8_lossy(name.as_bytes()).into());
        if headers.contains_key(FORWARDED_HEADER) {
            self.forwardings.fetch_add(1, Ordering::Relaxed);
        }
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
        self.note_cluster(response.headers());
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
