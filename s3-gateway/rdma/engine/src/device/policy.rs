//! A device's settings, and which peers it may reach. A token makes the server send to an address of the client's
//! choice, so that address must be the client's own or one that the operator has allowed.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};

use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Serialize};

use kantele_verbs::{DEFAULT_DC_KEY, Route};

/// The parameters of `s3_add_rdma_device`, which `docs/rdma-devices.md` describes.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceConfig {
    pub device: String,
    /// Without a port, the first active one is used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u8>,
    /// Without an index, a GID is chosen for each peer. hipobj-rc-v3 always follows the kernel's routes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid_index: Option<u8>,
    #[serde(default)]
    pub traffic_class: u8,
    /// This and `pkey_index` are for cuObject and the shim. The connection manager chooses both for hipobj-rc-v3.
    #[serde(default, skip_serializing_if = "is_default")]
    pub service_level: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pkey_index: u16,
    #[serde(default = "default_dc_key")]
    pub dc_key: u64,
    #[serde(default)]
    pub allow_rc_shim: bool,
    #[serde(default)]
    pub allowed_subnets: Vec<IpNet>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn default_dc_key() -> u64 {
    DEFAULT_DC_KEY
}

/// Whether an address is one of this machine's. Only those can be bound.
fn is_own_address(address: IpAddr) -> bool {
    !address.is_multicast() && !address.is_unspecified() && UdpSocket::bind((address, 0)).is_ok()
}

impl DeviceConfig {
    pub(crate) fn route(&self) -> Route {
        Route {
            gid_index: self.gid_index,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
            pkey_index: self.pkey_index,
        }
    }

    /// Whether a token from this HTTP peer may name this address.
    pub(crate) fn permits(&self, named: IpAddr, http_peer: IpAddr) -> bool {
        let named = named.to_canonical();
        let http_peer = http_peer.to_canonical();
        if named == http_peer || self.allowed_subnets.iter().any(|subnet| subnet.contains(&named)) {
            return true;
        }
        // A peer on loopback is this machine.
        http_peer.is_loopback() && is_own_address(named)
    }

    /// Whether a token may route by LID alone. A LID can name any port of the device's InfiniBand subnet, so all of
    /// that subnet must be allowed.
    pub(crate) fn permits_fabric(&self, own_gid: Ipv6Addr) -> bool {
        let fabric = IpNet::V6(Ipv6Net::new_assert(own_gid, 64));
        self.allowed_subnets.iter().any(|subnet| subnet.contains(&fabric))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config() -> DeviceConfig {
        let subnets = ["198.51.100.0/24", "fe80::/64", "fec0::/96"];
        DeviceConfig {
            device: String::new(),
            port: None,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            dc_key: 0,
            allow_rc_shim: false,
            allowed_subnets: subnets.map(|subnet| subnet.parse().unwrap()).into(),
        }
    }

    #[test]
    fn a_token_names_the_http_peer_or_an_allowed_subnet() {
        let permits = |named: &str, peer: &str| config().permits(named.parse().unwrap(), peer.parse().unwrap());
        assert!(permits("::ffff:203.0.113.5", "203.0.113.5"));
        assert!(permits("::ffff:198.51.100.9", "203.0.113.5"));
        assert!(permits("fe80::1:2", "203.0.113.5"));
        assert!(permits("127.0.0.2", "127.0.0.1"));

        assert!(!permits("203.0.113.6", "203.0.113.5"));
        assert!(!permits("127.0.0.1", "203.0.113.5"));
        assert!(!permits("203.0.113.6", "127.0.0.1"));
        assert!(!permits("224.0.0.1", "127.0.0.1"));
    }

    #[test]
    fn routing_by_lid_needs_the_whole_fabric_allowed() {
        assert!(config().permits_fabric("fe80::9".parse().unwrap()));
        assert!(!config().permits_fabric("fec0::9".parse().unwrap()));
    }
}
