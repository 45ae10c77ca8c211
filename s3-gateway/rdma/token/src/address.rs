//! Where a NIC's port is in the network.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The GID that RoCE gives to an IP address.
pub fn as_gid(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// The address of a peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub lid: u16,
    /// Without a GID, packets are routed by the LID alone, which only InfiniBand can do.
    pub gid: Option<Ipv6Addr>,
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid {
            Some(gid) => gid.to_canonical().fmt(formatter),
            None => write!(formatter, "LID {}", self.lid),
        }
    }
}
