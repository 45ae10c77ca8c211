//! The ways from a device to each of its DC peers.
//!
//! Switches choose among equal routes by the UDP source port, which an address handle fixes. So each peer has several
//! handles, and its transfers take them in turn. One transfer keeps to one, since DC reconnects at every change.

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

struct Peer {
    source: Gid,
    /// Or why it could not be resolved.
    handles: Result<Kept<Vec<Arc<AddressHandle>>>, String>,
    transfers: usize,
    expires: Instant,
}

impl Peer {
    fn next_handle(&mut self) -> Result<Arc<AddressHandle>, Error> {
        let handles = self
            .handles
            .as_ref()
            .map_err(|cause| Error::Unreachable(cause.clone()))?;
        self.transfers += 1;
        Ok(handles[self.transfers % handles.len()].clone())
    }
}

pub struct Paths {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    peers: Mutex<HashMap<Port, Peer>>,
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
        // An earlier call may have resolved the peer while this one waited for its turn.
        self.workshop
            .resolver
            .run(move || this.next_known(port).unwrap_or_else(|| this.resolve(source, port)))
            .await
    }

    fn next_known(&self, port: Port) -> Option<Result<Arc<AddressHandle>, Error>> {
        self.peers.lock().unwrap().get_mut(&port).map(Peer::next_handle)
    }

    fn resolve(&self, source: Gid, port: Port) -> Result<Arc<AddressHandle>, Error> {
        // InfiniBand's switches route by the LID alone.
        let count = if self.device.is_infiniband { 1 } else { PATHS_PER_PEER };
        let first_label = fastrand::u32(1..=FLOW_LABELS - count);
        let handles: Result<Vec<_>, _> = (first_label..first_label + count)
            .map(|flow_label| AddressHandle::new(&self.device, source, port, self.route, flow_label).map(Arc::new))
            .collect();
        let lifetime = if handles.is_ok() {
            RESOLVED_LIFETIME
        } else {
            FAILURE_LIFETIME
        };
        let mut peer = Peer {
            source,
            handles: handles
                .map(|handles| self.workshop.keep(handles))
                .map_err(|cause| cause.to_string()),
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

    pub fn sweep(&self, own: &PortState) {
        let now = Instant::now();
        self.peers
            .lock()
            .unwrap()
            .retain(|_, peer| peer.expires > now && own.gids.contains(&peer.source));
    }
}
