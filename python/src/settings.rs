//! The keywords of `Client`.

use std::path::PathBuf;
use std::time::Duration;

use kantele_client::s3::{Client, Config, Error, Given, Transport};
use pyo3::prelude::*;

/// Each `None` leaves a setting as the environment has it.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    endpoint_url: Option<String>,
    access_key: Option<String>,
    secret_key: Option<String>,
    session_token: Option<String>,
    region: Option<String>,
    ca_bundle: Option<PathBuf>,
    transport: String,
    allow_fallback: bool,
    timeout: Option<f64>,
    request_timeout: f64,
    part_bytes: usize,
    in_flight: usize,
    rdma_device: Option<String>,
    rdma_address: Option<String>,
    gid_index: Option<u8>,
    traffic_class: u8,
}

pub fn duration_of(name: &str, seconds: f64) -> Result<Duration, Error> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(Error::Config(format!(
            "{name} must be 0 seconds or more, and is {seconds}"
        )));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Settings {
    pub fn into_config(self) -> Result<Config, Error> {
        let keys = match (self.access_key, self.secret_key) {
            (Some(access_key), Some(secret_key)) => Some((access_key, secret_key)),
            (None, None) => None,
            _ => return Err(Error::Config("access_key and secret_key go together".into())),
        };
        let mut config = Config::from_environment_but(Given {
            endpoint: self.endpoint_url,
            keys,
            profile: None,
        })?;
        let Some((_, transport)) = Transport::NAMED.into_iter().find(|(name, _)| *name == self.transport) else {
            let names = Transport::NAMED.map(|(name, _)| name).join(", ");
            return Err(Error::Config(format!("transport must be one of {names}")));
        };
        config.transport = transport;
        config.session_token = self.session_token.or(config.session_token);
        config.region = self.region.unwrap_or(config.region);
        config.ca_bundle = self.ca_bundle.or(config.ca_bundle);
        config.allows_fallback = self.allow_fallback;
        // Each call is given the time-out anew. It is only checked here.
        duration_of("timeout", self.timeout.unwrap_or_default())?;
        config.timeout = duration_of("request_timeout", self.request_timeout)?;
        config.part_bytes = self.part_bytes;
        config.in_flight = self.in_flight;
        config.rdma_device = self.rdma_device;
        if let Some(address) = self.rdma_address {
            let not_an_address = |_| Error::Config(format!("rdma_address {address:?} is no IP address"));
            config.rdma_address = Some(address.parse().map_err(not_an_address)?);
        }
        config.gid_index = self.gid_index;
        config.traffic_class = self.traffic_class;
        Client::check(&config)?;
        Ok(config)
    }
}
