//! A client's way to one server. In a cluster it has one to its endpoint, and one to each target.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::discovery::discover;
use super::route::PayloadRoute;
use crate::s3::config::Config;
use crate::s3::error::Error;
use crate::s3::http::{HttpClient, IsGone};
use crate::s3::threads::Helpers;

/// Memory has one key for all links that have the same of these.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct KeySpace(u64);

impl KeySpace {
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The way to one server: the settings, the connections for requests, and the route for payloads.
pub struct ServerLink {
    pub config: Config,
    pub http: HttpClient,
    pub route: PayloadRoute,
    /// Why the route is the one that it is.
    pub route_reason: String,
    pub key_space: KeySpace,
    /// All links of one client have the same.
    pub helpers: Arc<Helpers>,
    has_batches: OnceLock<bool>,
}

impl ServerLink {
    pub fn open(config: Config) -> Result<Self, Error> {
        config.check_limits()?;
        let http = HttpClient::new(&config)?;
        Self::with_route(config, http, Arc::default())
    }

    fn with_route(config: Config, http: HttpClient, helpers: Arc<Helpers>) -> Result<Self, Error> {
        let (route, route_reason) = PayloadRoute::choose(&config, &http)?;
        Ok(Self {
            config,
            http,
            route,
            route_reason,
            key_space: KeySpace::new(),
            helpers,
            has_batches: OnceLock::new(),
        })
    }

    /// Opens this client's link to another target of its server's cluster.
    pub fn open_sibling(&self, address: &str, is_gone: IsGone) -> Result<Self, Error> {
        let mut config = self.config.clone();
        config.endpoint = address.into();
        // A target that the transport cannot reach still answers what has no payload.
        config.allows_fallback = true;
        let http = HttpClient::new(&config)?;
        http.watch_with(|| is_gone);
        discover(&http)?;
        // From where the client is, the address may lead somewhere else.
        if http.cluster() != self.http.cluster() {
            return Err(Error::Protocol("a target's address leads out of its cluster"));
        }
        let mut link = Self::with_route(config, http, self.helpers.clone())?;
        link.config.allows_fallback = self.config.allows_fallback;
        link.has_batches.get_or_init(|| true);
        Ok(link)
    }

    /// Uses the RDMA adapter of another link if that will do, so that memory is not registered for each target.
    pub fn share_adapter_of(&mut self, other: &Self) {
        if let (PayloadRoute::Rdma(own), PayloadRoute::Rdma(shared)) = (&mut self.route, &other.route)
            && shared.can_replace(own)
        {
            *own = shared.clone();
            self.key_space = other.key_space;
        }
    }

    pub fn is_of_same_client(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.helpers, &other.helpers)
    }

    /// Whether the server serves batches. The first call asks it.
    pub fn has_batches(&self) -> Result<bool, Error> {
        if let Some(&known) = self.has_batches.get() {
            return Ok(known);
        }
        let offered = discover(&self.http)?;
        Ok(*self.has_batches.get_or_init(|| offered.has_batches))
    }
}

impl Drop for ServerLink {
    fn drop(&mut self) {
        if let Some(pairings) = self.route.shim_pairings() {
            pairings.disconnect_all(&self.http);
        }
    }
}
