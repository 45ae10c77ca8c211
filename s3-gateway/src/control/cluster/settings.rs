//! Checking the parameters of `s3_join_cluster`, and reading the files that they name.

use std::net::IpAddr;
use std::time::Duration;

use http::Uri;
use kantele_etcd::{Access, Identity};

use crate::config::ClusterConfig;
use crate::control::error::Error;
use crate::http::read_pem;
use crate::protocol::auth::read_secret;

/// A failover takes this, the store's own lease of 2 s, and about 1.5 s more.
const LEASE_SECONDS_DEFAULT: u32 = 8;
const NAME_BYTES_MAX: usize = 63;
/// A store's heartbeat has room for its owner's address, up to this length.
const URL_BYTES_MAX: usize = 255;

/// Refuses a name for a cluster or a shard that would not stay plain in a key, a header or a label.
pub fn check_name(parameter: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if (1..=NAME_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Error::Cluster(format!(
        "{parameter} must have 1 to {NAME_BYTES_MAX} letters, digits, hyphens, underscores and dots"
    )))
}

/// The one spelling of a URL that has only a scheme, a host and perhaps a port.
pub fn plain_url(parameter: &str, text: &str) -> Result<String, Error> {
    let url = text.trim().trim_end_matches('/').to_ascii_lowercase();
    if url.len() <= URL_BYTES_MAX && url.parse().is_ok_and(|parsed| is_plain(&parsed)) {
        return Ok(url);
    }
    // The text is not repeated, since it may have a password in it.
    Err(Error::Cluster(format!(
        "{parameter} must be http://HOST:PORT or https://HOST:PORT, with a host that others can reach"
    )))
}

fn is_plain(url: &Uri) -> bool {
    let Some(authority) = url.authority() else { return false };
    let host = authority.host();
    let is_any_address = host
        .trim_matches(['[', ']'])
        .parse()
        .is_ok_and(|host: IpAddr| host.is_unspecified());
    let has_usable_port = authority.as_str() == host || authority.port_u16().is_some_and(|port| port > 0);
    matches!(url.scheme_str(), Some("http" | "https"))
        && !host.is_empty()
        && !is_any_address
        && has_usable_port
        && !authority.as_str().contains('@')
        && url.path_and_query().is_none_or(|path| path == "/")
}

pub fn lease_time(config: &ClusterConfig) -> Result<Duration, Error> {
    match config.lease_seconds.unwrap_or(LEASE_SECONDS_DEFAULT) {
        seconds @ 2..=60 => Ok(Duration::from_secs(seconds.into())),
        _ => Err(Error::BadOption("lease_seconds must be from 2 to 60")),
    }
}

pub fn etcd_access(config: &ClusterConfig) -> Result<Access, Error> {
    let refuse = |rule| Err(Error::BadOption(rule));
    let urls = config.etcd.iter().map(|url| plain_url("each URL in etcd", url));
    let urls = urls.collect::<Result<Vec<_>, _>>()?;
    let with_tls = urls.iter().filter(|url| url.starts_with("https://")).count();
    if urls.is_empty() {
        return refuse("etcd must list the URL of at least one member");
    }
    if with_tls != 0 && with_tls != urls.len() {
        return refuse("the URLs in etcd must all start with http://, or all with https://");
    }
    if with_tls == 0 && (config.etcd_ca_cert.is_some() || config.etcd_cert.is_some()) {
        return refuse("etcd_ca_cert and etcd_cert need URLs in etcd that start with https://");
    }

    let login = match (&config.etcd_user, &config.etcd_password_file) {
        (None, None) => None,
        (Some(user), Some(path)) => {
            let unreadable = |cause| Error::Cluster(format!("cannot read etcd_password_file {path:?}: {cause}"));
            Some((user.clone(), read_secret(path).map_err(unreadable)?))
        }
        _ => return refuse("give both etcd_user and etcd_password_file, or neither"),
    };
    let identity = match (&config.etcd_cert, &config.etcd_key) {
        (None, None) => None,
        (Some(certificate), Some(key)) => Some(Identity {
            certificate: read_pem(certificate)?,
            key: read_pem(key)?,
        }),
        _ => return refuse("give both etcd_cert and etcd_key, or neither"),
    };
    Ok(Access {
        urls,
        login,
        authorities: config.etcd_ca_cert.as_deref().map(read_pem).transpose()?,
        identity,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_has_one_spelling_and_names_a_host_that_can_be_reached() {
        for (typed, plain) in [
            (" HTTP://Node-1:9000/ ", "http://node-1:9000"),
            ("https://node", "https://node"),
            ("http://[::1]:9000", "http://[::1]:9000"),
        ] {
            assert_eq!(plain_url("address", typed).unwrap(), plain);
        }
        for typed in [
            "",
            "node:9000",
            "ftp://node",
            "http://:9000",
            "http://0.0.0.0:9000",
            "http://[::]:9000",
            "http://node:0",
            "http://node:99999",
            "http://user:password@node:9000",
            "http://node:9000/bucket",
            "http://one:2379,http://other:2379",
        ] {
            assert!(plain_url("address", typed).is_err(), "{typed}");
        }
    }
}
