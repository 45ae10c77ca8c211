//! Which of several devices serves a peer.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kantele_token::Port;
use kantele_verbs::{PortState, Route};

/// The bits of an InfiniBand GID behind its subnet's prefix. They say nothing about where a port is.
const PORT_GUID_BITS: u32 = 64;
/// Beyond this many peers, further silences are not noted.
const SILENT_PEERS_MAX: usize = 4096;
const SILENCE_LIFETIME: Duration = Duration::from_secs(3600);

/// How well a device suits a peer. The least is the best, and the fields count in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    is_down: bool,
    /// The bits of the peer's address behind the prefix that it shares with the device's.
    distance: u32,
    /// When the peer last failed to answer on this device. Addresses cannot tell separate rails with one prefix apart,
    /// so this is what makes a client's retry go by another rail.
    unanswered_at: Option<Instant>,
}

impl Rank {
    pub fn new(own: &PortState, route: Route, peer: Port, unanswered_at: Option<Instant>) -> Self {
        let address = peer.gid.unwrap_or(Ipv6Addr::UNSPECIFIED);
        let distance = match own.gid_towards(address, route) {
            Some(gid) if own.is_infiniband => gid.distance(address).max(PORT_GUID_BITS),
            Some(gid) => gid.distance(address),
            None => u32::MAX,
        };
        Self {
            is_down: !own.is_active,
            distance,
            unanswered_at,
        }
    }
}

/// The prefix of an InfiniBand port's subnet. Other ports have none.
fn subnet_prefix(port: &PortState) -> Option<u128> {
    if !port.is_infiniband {
        return None;
    }
    Some(port.gids.first()?.address.to_bits() >> PORT_GUID_BITS)
}

/// Whether two ports are InfiniBand's, and no GID tells which of them a peer is connected to.
pub fn share_subnet_prefix(one: &PortState, other: &PortState) -> bool {
    subnet_prefix(one).is_some() && subnet_prefix(one) == subnet_prefix(other)
}

/// The peers whose last transfer on a device got no answer, and when that was.
#[derive(Default)]
pub struct Silences(Mutex<HashMap<Port, Instant>>);

impl Silences {
    pub fn note(&self, peer: Port) {
        let mut peers = self.0.lock().unwrap();
        if peers.len() < SILENT_PEERS_MAX || peers.contains_key(&peer) {
            peers.insert(peer, Instant::now());
        }
    }

    pub fn forget(&self, peer: Port) {
        self.0.lock().unwrap().remove(&peer);
    }

    /// When the peer last failed to answer, unless it has answered since.
    pub fn of(&self, peer: Port) -> Option<Instant> {
        self.0.lock().unwrap().get(&peer).copied()
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        let mut peers = self.0.lock().unwrap();
        peers.retain(|_, noted| now - *noted < SILENCE_LIFETIME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kantele_verbs::Gid;

    fn port(address: &str) -> PortState {
        let gid = Gid {
            index: 0,
            address: address.parse().unwrap(),
            is_routable: true,
        };
        PortState {
            is_infiniband: !address.contains('.'),
            is_active: true,
            mtu_bytes: 4096,
            gids: vec![gid],
        }
    }

    fn rank(own: &PortState, peer: &str, unanswered_at: Option<Instant>) -> Rank {
        let peer = Port {
            lid: 1,
            gid: Some(peer.parse().unwrap()),
        };
        Rank::new(own, Route::default(), peer, unanswered_at)
    }

    #[test]
    fn the_nearest_port_that_is_up_is_best_even_if_the_peer_was_silent() {
        let mut near = port("::ffff:192.0.2.1");
        let far = port("::ffff:198.51.100.1");
        let peer = "::ffff:192.0.2.9";
        assert!(rank(&near, peer, Some(Instant::now())) < rank(&far, peer, None));

        near.is_active = false;
        assert!(rank(&far, peer, None) < rank(&near, peer, None));
    }

    #[test]
    fn only_infiniband_ports_share_a_subnet_prefix() {
        let share = |one, other| share_subnet_prefix(&port(one), &port(other));
        assert!(share("fe80::2:1", "fe80::ffff:1"));
        assert!(!share("fe80::2:1", "fe80:0:0:1::2:3"));
        assert!(!share("::ffff:192.0.2.1", "::ffff:192.0.2.2"));
    }

    #[test]
    fn rails_are_told_apart_by_their_prefix_or_else_by_who_answered() {
        let one = port("fe80::2:1");
        let twin = port("fe80::ffff:1");
        let other = port("fe80:0:0:1::2:3");
        let peer = "fe80::2:2";
        assert!(rank(&twin, peer, None) < rank(&other, peer, None));
        assert_eq!(rank(&one, peer, None), rank(&twin, peer, None));

        let earlier = Instant::now();
        let later = earlier + Duration::from_secs(1);
        assert!(rank(&twin, peer, None) < rank(&one, peer, Some(earlier)));
        assert!(rank(&one, peer, Some(earlier)) < rank(&twin, peer, Some(later)));
    }
}
