//! What a client and all of its memory share.

use std::sync::OnceLock;

use super::discovery::discover;
use super::route::PayloadRoute;
use crate::s3::config::Config;
use crate::s3::error::Error;
use crate::s3::http::HttpClient;
use crate::s3::threads::Helpers;

/// The way to one server: the settings, the connections for requests, and the route for payloads.
pub struct ServerLink {
    pub config: Config,
    pub http: HttpClient,
    pub route: PayloadRoute,
    /// Why the route is the one that it is.
    pub route_reason: String,
    pub helpers: Helpers,
    has_batches: OnceLock<bool>,
}

impl ServerLink {
    pub fn open(config: Config) -> Result<Self, Error> {
        config.check_limits()?;
        let http = HttpClient::new(&config)?;
        let (route, route_reason) = PayloadRoute::choose(&config, &http)?;
        Ok(Self {
            config,
            http,
            route,
            route_reason,
            helpers: Helpers::default(),
            has_batches: OnceLock::new(),
        })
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
