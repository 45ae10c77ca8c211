//! Which of several devices serves a peer.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kantele_token::Port;
use kantele_verbs::{PortState, Route};

/// The bits of an InfiniBand GID behind its subnet's prefix. They say nothing about where a port is.
const PORT_GUID_BITS: u32 = 64;
/// Beyond it, further silences are not noted.
const SILENT_PEERS_MAX: usize = 4096;
const SILENCE_LIFETIME: Duration = Duration::from_secs(3600);

/// How well a device suits a peer. The least is the best, and the fields count in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    is_down: bool,
    distance: u32,
    /// Addresses cannot tell separate rails with one prefix apart. A client's retry then goes by another rail.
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

/// Whether two ports are InfiniBand's, and no GID tells which of them a peer is connected to.
pub fn share_subnet_prefix(one: &PortState, other: &PortState) -> bool {
    let prefix = |port: &PortState| {
        let gid = port.gids.first().filter(|_| port.is_infiniband)?;
        Some(gid.address.to_bits() >> PORT_GUID_BITS)
    };
    prefix(one).is_some() && prefix(one) == prefix(other)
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

    pub fn of(&self, peer: Port) -> Option<Instant> {
        self.0.lock().unwrap().get(&peer).copied()
    }

    pub fn sweep(&self) {
        let now = Instant::now();
        self.0
            .lock()
            .unwrap()
            .retain(|_, noted| now - *noted < SILENCE_LIFETIME);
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
        Rank::new(
            own,
            Route::default(),
            Port {
                lid: 1,
                gid: Some(peer.parse().unwrap()),
            },
            unanswered_at,
        )
    }

    #[test]
    fn the_nearest_port_that_is_up_is_best_even_if_the_peer_was_silent() {
        let (near, far, peer) = (
            port("::ffff:192.0.2.1"),
            port("::ffff:198.51.100.1"),
            "::ffff:192.0.2.9",
        );
        assert!(rank(&near, peer, Some(Instant::now())) < rank(&far, peer, None));
        assert!(
            rank(&far, peer, None)
                < rank(
                    &PortState {
                        is_active: false,
                        ..near
                    },
                    peer,
                    None
                )
        );
    }

    #[test]
    fn rails_are_told_apart_by_their_prefix_or_else_by_who_answered() {
        let (one, twin, other) = (port("fe80::2:1"), port("fe80::ffff:1"), port("fe80:0:0:1::2:3"));
        let peer = "fe80::2:2";
        assert!(share_subnet_prefix(&one, &twin) && !share_subnet_prefix(&one, &other));
        assert!(!share_subnet_prefix(
            &port("::ffff:192.0.2.1"),
            &port("::ffff:192.0.2.2")
        ));
        assert!(rank(&twin, peer, None) < rank(&other, peer, None));
        assert_eq!(rank(&one, peer, None), rank(&twin, peer, None));

        let earlier = Instant::now();
        let later = earlier + Duration::from_secs(1);
        assert!(rank(&twin, peer, None) < rank(&one, peer, Some(earlier)));
        assert!(rank(&one, peer, Some(earlier)) < rank(&twin, peer, Some(later)));
    }
}
