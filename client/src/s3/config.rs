//! A client's settings, and reading them as AWS's tools do.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::{DownloadCheck, Error};

/// How payloads move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// The best that a Kantele target says it has: shared memory, then RDMA, then HTTP. With other servers, HTTP.
    Auto,
    Http,
    SharedMemory,
    /// `Dc` where both ends have it and their MTUs are equal, and else `Rc`.
    Rdma,
    /// cuObject's dialect, which needs ConnectX NICs. Untested on hardware.
    Dc,
    /// hipobj-rc-v3.
    Rc,
    /// elbencho's dialect.
    Shim,
}

/// It has no `Debug`, so that the secret cannot end up in a log.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// As `http://host:port`. Buckets are addressed by path.
    pub endpoint: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
    pub session_token: Option<String>,
    /// A PEM file of the certificates to trust, in place of the system's.
    pub ca_bundle: Option<PathBuf>,
    pub transport: Transport,
    /// Whether a payload that cannot go by its transport goes by HTTP. A [`Report`](super::Report) says so.
    pub allows_fallback: bool,
    /// What one request moves. Uploads use at least 5 MiB, and as much as keeps them within 10,000 parts.
    pub part_bytes: usize,
    /// Requests that one call has running at once.
    pub in_flight: usize,
    /// Whether uploads carry a CRC64NVME. Those straight from GPU memory never do.
    pub sends_checksums: bool,
    pub download_check: DownloadCheck,
    /// For a request that makes no progress. It is tried three times.
    pub timeout: Duration,
    /// By default the one that has `rdma_address`, or else the first.
    pub rdma_device: Option<String>,
    /// The local address for RDMA. By default the one that reaches the endpoint.
    pub rdma_address: Option<IpAddr>,
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
    /// With `pkey_index`, for `Dc` and `Shim`. The connection manager chooses both for `Rc`.
    pub service_level: u8,
    pub pkey_index: u16,
    pub dc_key: u64,
}

impl Config {
    pub fn new(endpoint: impl Into<String>, access_key: impl Into<String>, secret_key: impl Into<String>) -> Self {
        Self {
            endpoint: endpoint.into(),
            region: "us-east-1".into(),
            access_key: access_key.into(),
            secret_key: secret_key.into(),
            session_token: None,
            ca_bundle: None,
            transport: Transport::Auto,
            allows_fallback: true,
            part_bytes: 16 << 20,
            in_flight: 4,
            sends_checksums: true,
            download_check: DownloadCheck::Auto,
            timeout: Duration::from_secs(60),
            rdma_device: None,
            rdma_address: None,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            dc_key: kantele_rdma::verbs::DEFAULT_DC_KEY,
        }
    }

    /// From the `AWS_*` variables, and then from the profile in AWS's credentials and config files.
    pub fn from_environment() -> Result<Self, Error> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        let mut saved = HashMap::new();
        for (name, file) in [
            ("AWS_CONFIG_FILE", "config"),
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
        ] {
            let path = variable(name).or_else(|| Some(format!("{}/.aws/{file}", variable("HOME")?)));
            let bytes = path.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
            saved.extend(profile_settings(&String::from_utf8_lossy(&bytes), &profile));
        }
        let setting =
            |names: &[&str], key: &str| names.iter().find_map(|name| variable(name)).or(saved.get(key).cloned());
        let required = |names: &[&str], key: &str| {
            setting(names, key).ok_or_else(|| {
                Error::Config(format!(
                    "set {}, or {key} in the AWS profile {profile:?}",
                    names[names.len() - 1]
                ))
            })
        };
        let mut this = Self::new(
            required(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")?,
            required(&["AWS_ACCESS_KEY_ID"], "aws_access_key_id")?,
            required(&["AWS_SECRET_ACCESS_KEY"], "aws_secret_access_key")?,
        );
        this.region = setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or(this.region);
        // A token belongs to the keys that it came with.
        this.session_token = match variable("AWS_ACCESS_KEY_ID") {
            Some(_) => variable("AWS_SESSION_TOKEN"),
            None => saved.get("aws_session_token").cloned(),
        };
        this.ca_bundle = setting(&["AWS_CA_BUNDLE"], "ca_bundle").map(PathBuf::from);
        Ok(this)
    }
}

fn profile_settings(text: &str, profile: &str) -> HashMap<String, String> {
    let (mut settings, mut is_inside) = (HashMap::new(), false);
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some((section, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = section.strip_prefix("profile ").unwrap_or(section).trim() == profile;
        } else if let Some((key, value)) = line
            .split_once('=')
            .filter(|_| is_inside && !line.starts_with(['#', ';']))
        {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chosen_profile_is_read() {
        let text = "\u{feff}[default]\r\nregion = a\r\n[profile two] # note\r\n# region = x\r\nRegion=b\r\nkey = c=\r\n[three]\nregion=d";
        let expected = [("region", "b"), ("key", "c=")].map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(profile_settings(text, "two"), expected.into());
        assert_eq!(profile_settings(text, "default")["region"], "a");
    }
}
