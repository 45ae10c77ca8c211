//! What a client and all of its memory share.

use super::route::PayloadRoute;
use crate::s3::config::Config;
use crate::s3::error::Error;
use crate::s3::http::HttpClient;

/// The way to one server: the settings, the connections for requests, and the route for payloads.
pub struct ServerLink {
    pub config: Config,
    pub http: HttpClient,
    pub route: PayloadRoute,
}

impl ServerLink {
    pub fn open(config: Config) -> Result<Self, Error> {
        config.check_limits()?;
        let http = HttpClient::new(&config)?;
        let route = PayloadRoute::choose(&config, &http)?;
        Ok(Self { config, http, route })
    }
}

impl Drop for ServerLink {
    fn drop(&mut self) {
        if let Some(pairings) = self.route.shim_pairings() {
            pairings.disconnect_all(&self.http);
        }
    }
}
