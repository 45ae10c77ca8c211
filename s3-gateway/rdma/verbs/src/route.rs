//! What a port looks like at one moment, and the settings with which packets leave it.

use std::net::{Ipv4Addr, Ipv6Addr};

/// One of a port's own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// The GID's place in the port's table.
    pub index: u8,
    pub address: Ipv6Addr,
    /// Whether the GID is of RoCE v2 or of InfiniBand, and not of RoCE v1.
    pub is_routable: bool,
}

impl Gid {
    /// The number of bits behind the prefix that this GID shares with an address.
    pub fn distance(&self, address: Ipv6Addr) -> u32 {
        let differing_bits = self.address.to_bits() ^ address.to_bits();
        Ipv6Addr::BITS - differing_bits.leading_zeros()
    }
}

/// The operator's settings for the packets that leave a port.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Without an index, a GID is chosen for each peer.
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u16,
}

/// A port's state follows its network interface, and can change while the device is open.
#[derive(Clone, Debug)]
pub struct PortState {
    pub is_infiniband: bool,
    pub is_active: bool,
    /// The largest payload of an RDMA packet: a power of two from 256 to 4096.
    pub mtu_bytes: u32,
    pub gids: Vec<Gid>,
}

impl PortState {
    /// The GID from which to reach a peer: of the peer's family, and as close to the peer as there is.
    pub fn gid_towards(&self, peer: Ipv6Addr, route: Route) -> Option<Gid> {
        let is_usable = |gid: &Gid| match route.gid_index {
            Some(index) => gid.index == index,
            None => gid.is_routable && (self.is_infiniband || is_ipv4(gid.address) == is_ipv4(peer)),
        };
        let usable = self.gids.iter().copied().filter(is_usable);
        usable.min_by_key(|gid| (gid.distance(peer), gid.index))
    }

    /// The GID for a queue pair that has no peer yet. Every interface has an IPv6 GID, in use or not, so IPv4 is first.
    pub fn default_gid(&self, route: Route) -> Option<Gid> {
        let any_ipv4 = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();
        self.gid_towards(any_ipv4, route)
            .or_else(|| self.gid_towards(Ipv6Addr::UNSPECIFIED, route))
    }
}

fn is_ipv4(address: Ipv6Addr) -> bool {
    address.to_ipv4_mapped().is_some()
}
