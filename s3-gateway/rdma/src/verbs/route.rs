//! What a port looks like at one moment, and the settings with which packets leave it.

use std::net::Ipv6Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// RoCE v2, or InfiniBand.
    pub is_routable: bool,
}

impl Gid {
    /// The number of bits behind the prefix that it shares with an address.
    pub fn distance(&self, address: Ipv6Addr) -> u32 {
        128 - (self.address.to_bits() ^ address.to_bits()).leading_zeros()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u16,
}

/// All of it follows the network interface, and can change while a device is open.
#[derive(Clone, Debug)]
pub struct PortState {
    pub is_infiniband: bool,
    pub is_active: bool,
    /// Of an RDMA packet's payload: a power of two from 256 to 4096.
    pub mtu_bytes: u32,
    pub gids: Vec<Gid>,
}

impl PortState {
    /// The GID from which to reach a peer: of its family, and as close to it as there is.
    pub fn gid_towards(&self, peer: Ipv6Addr, route: Route) -> Option<Gid> {
        let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
        let is_usable = |gid: &Gid| match route.gid_index {
            Some(index) => gid.index == index,
            None => gid.is_routable && (self.is_infiniband || is_ipv4(gid.address) == is_ipv4(peer)),
        };
        self.gids
            .iter()
            .copied()
            .filter(is_usable)
            .min_by_key(|gid| (gid.distance(peer), gid.index))
    }

    /// The GID for a queue pair that has no peer yet. Every interface has an IPv6 one, in use or not, so IPv4 is first.
    pub fn default_gid(&self, route: Route) -> Option<Gid> {
        let any_ipv4 = std::net::Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();
        self.gid_towards(any_ipv4, route)
            .or_else(|| self.gid_towards(Ipv6Addr::UNSPECIFIED, route))
    }
}
