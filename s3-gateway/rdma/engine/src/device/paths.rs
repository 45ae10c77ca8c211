//! The ways from a device to each of its DC peers.
//!
//! Switches choose among equal routes by the UDP source port, which an address handle fixes. So each peer has several
//! handles, and its transfers take them in turn. One transfer keeps to one, since DC reconnects at every change.
//!
//! Invariants:
//! - At most [`PEERS_MAX`] peers are remembered, each with at least one handle or with the reason why it has none.
//! - Handles are made only on the resolver's thread, since that waits for the peer.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::workshop::{Kept, Workshop};
use crate::error::Error;
use kantele_token::Port;
use kantele_verbs::{AddressHandle, Device, Gid, PortState, Route};

const PATHS_PER_PEER: u32 = 8;
/// Flow labels below this each give a source port of their own. Label 0 would leave the choice to the library.
const FLOW_LABELS: u32 = 1 << 14;
/// Further peers are resolved for each request.
const PEERS_MAX: usize = 4096;
/// A handle holds the peer's MAC address, which can change.
const RESOLVED_LIFETIME: Duration = Duration::from_secs(60);
/// Each try at an absent peer holds the resolver for a second.
const FAILURE_LIFETIME: Duration = Duration::from_secs(10);

struct KnownPeer {
    source: Gid,
    /// The ways to the peer, or why it could not be resolved.
    handles: Result<Kept<Vec<Arc<AddressHandle>>>, String>,
    /// Counts the peer's transfers, so that they take the handles in turn.
    transfers: usize,
    expires: Instant,
}

impl KnownPeer {
    fn next_handle(&mut self) -> Result<Arc<AddressHandle>, Error> {
        let handles = match &self.handles {
            Ok(handles) => handles,
            Err(cause) => return Err(Error::Unreachable(cause.clone())),
        };
        self.transfers += 1;
        Ok(handles[self.transfers % handles.len()].clone())
    }
}

pub struct Paths {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    peers: Mutex<HashMap<Port, KnownPeer>>,
}

impl Paths {
    pub fn new(device: &Arc<Device>, route: Route, workshop: &Workshop) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            route,
            workshop: workshop.clone(),
            peers: Mutex::default(),
        })
    }

    /// The handle for a peer's next transfer.
    pub async fn next(self: &Arc<Self>, own: &PortState, port: Port) -> Result<Arc<AddressHandle>, Error> {
        if let Some(known) = self.next_known(port) {
            return known;
        }
        let source = own.gid_towards(port.gid.unwrap_or(Ipv6Addr::UNSPECIFIED), self.route);
        let source = source.ok_or_else(|| kantele_verbs::Error::NoGid(self.device.name.clone()))?;
        let this = self.clone();
        // An earlier call may have resolved the peer while this one waited for the resolver.
        let look_up_or_resolve = move || match this.next_known(port) {
            Some(known) => known,
            None => this.resolve(source, port),
        };
        self.workshop.resolver.run(look_up_or_resolve).await
    }

    fn next_known(&self, port: Port) -> Option<Result<Arc<AddressHandle>, Error>> {
        self.peers.lock().unwrap().get_mut(&port).map(KnownPeer::next_handle)
    }

    fn make_handles(&self, source: Gid, port: Port) -> Result<Vec<Arc<AddressHandle>>, Error> {
        // InfiniBand's switches route by the LID alone.
        let count = if self.device.is_infiniband { 1 } else { PATHS_PER_PEER };
        let first_label = fastrand::u32(1..=FLOW_LABELS - count);
        let mut handles = Vec::new();
        for flow_label in first_label..first_label + count {
            let handle = AddressHandle::new(&self.device, source, port, self.route, flow_label)?;
            handles.push(Arc::new(handle));
        }
        Ok(handles)
    }

    /// Resolves a peer, which blocks, remembers the outcome, and returns the first handle.
    fn resolve(&self, source: Gid, port: Port) -> Result<Arc<AddressHandle>, Error> {
        let handles = match self.make_handles(source, port) {
            Ok(handles) => Ok(self.workshop.keep(handles)),
            Err(cause) => Err(cause.to_string()),
        };
        let lifetime = if handles.is_ok() {
            RESOLVED_LIFETIME
        } else {
            FAILURE_LIFETIME
        };
        let mut peer = KnownPeer {
            source,
            handles,
            transfers: 0,
            expires: Instant::now() + lifetime,
        };
        let handle = peer.next_handle();
        let mut peers = self.peers.lock().unwrap();
        if peers.len() < PEERS_MAX {
            peers.insert(port, peer);
        }
        handle
    }

    /// Forgets the peers that have expired, and those whose source GID the port no longer has.
    pub fn sweep(&self, own: &PortState) {
        let now = Instant::now();
        let mut peers = self.peers.lock().unwrap();
        peers.retain(|_, peer| peer.expires > now && own.gids.contains(&peer.source));
    }
}
