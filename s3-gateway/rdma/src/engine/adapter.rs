//! One RDMA device of the server, and the queue pairs that it keeps between requests.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::choice::Silences;
use super::initiators::Initiators;
use super::paths::Paths;
use super::port_watch::PortWatch;
use super::workshop::{Kept, Workshop};
use crate::token::Port;
use crate::topology::Node;
use crate::verbs::{DcAddress, DcInitiator, Device, Dialled, QueuePair};
use crate::{DeviceConfig, Error};

const IDLE_CONNECTIONS_MAX: usize = 256;
const IDLE_CONNECTION_LIFETIME: Duration = Duration::from_secs(60);
/// The shim's client pairs again after 120 s of its own.
const IDLE_PAIRING_LIFETIME: Duration = Duration::from_secs(300);

/// Empty while a transfer has the queue pair, and for good if that transfer failed.
pub(crate) type PairedSlot = Option<(Kept<QueuePair>, Instant)>;

pub(crate) struct Session {
    pub http_peer: IpAddr,
    pub slot: Arc<async_lock::Mutex<PairedSlot>>,
}

struct IdleConnection {
    peer: SocketAddr,
    connection: Kept<Dialled>,
    since: Instant,
}

pub(crate) struct Adapter {
    pub config: DeviceConfig,
    pub device: Arc<Device>,
    pub node: Option<Node>,
    pub port: Arc<PortWatch>,
    pub workshop: Workshop,
    /// What the operator should know about how it is set up. Each has been logged.
    pub warnings: Mutex<Vec<String>>,

    pub can_do_dc: bool,
    pub initiators: Arc<Initiators>,
    paths: Arc<Paths>,
    pub silences: Silences,

    /// Of hipobj-rc-v3, oldest first.
    idle_connections: Mutex<VecDeque<IdleConnection>>,
    /// Of the shim.
    pub sessions: Mutex<HashMap<u128, Session>>,
}

/// Not every mlx5 device has DC, and only making an initiator tells.
fn probe_dc(device: &Device, initiators: &Initiators) -> bool {
    if !device.is_mlx5() {
        return false;
    }
    match initiators.make() {
        Ok(initiator) => initiators.give_back(initiator),
        // The interface may get its address later.
        Err(Error::NoGid(_)) => {}
        Err(cause) => {
            log::warn!("RDMA device {:?} cannot do DC: {cause}", device.name);
            return false;
        }
    }
    true
}

impl Adapter {
    /// This blocks.
    pub fn open(config: DeviceConfig, workshop: Workshop) -> Result<Self, Error> {
        let device = Device::open(&config.device, config.port)?;
        let route = config.route();
        device.check_route(route)?;
        let initiators = Initiators::new(&device, route, &workshop);
        let can_do_dc = probe_dc(&device, &initiators);

        let dialects = if can_do_dc {
            "cuObject and hipobj-rc-v3"
        } else {
            "hipobj-rc-v3; cuObject needs a ConnectX NIC"
        };
        let mtu_bytes = device.state()?.mtu_bytes;
        log::info!(
            "port {} of RDMA device {:?}, with an MTU of {mtu_bytes}, serves {dialects}",
            device.port,
            device.name
        );
        Ok(Self {
            config,
            node: Node::of(&device),
            port: PortWatch::new(&device)?,
            warnings: Mutex::default(),
            can_do_dc,
            initiators,
            paths: Paths::new(&device, route, &workshop),
            silences: Silences::default(),
            idle_connections: Mutex::default(),
            sessions: Mutex::default(),
            device,
            workshop,
        })
    }

    pub fn warn(&self, warning: String) {
        log::warn!("RDMA device {:?}: {warning}", self.device.name);
        self.warnings.lock().unwrap().push(warning);
    }

    /// Does not block: whatever goes is destroyed in the workshop.
    pub fn sweep(&self) {
        self.port.refresh(&self.workshop.maker);
        if let Some(port) = self.port.last().filter(|_| self.can_do_dc) {
            self.initiators.sweep(&port.state);
            self.paths.sweep(&port.state);
        }
        self.silences.sweep();

        let is_usable =
            |idle: &IdleConnection| idle.since.elapsed() < IDLE_CONNECTION_LIFETIME && idle.connection.is_alive();
        self.idle_connections.lock().unwrap().retain(is_usable);
        let is_fresh = |slot: &PairedSlot| {
            slot.as_ref()
                .is_some_and(|(_, since)| since.elapsed() < IDLE_PAIRING_LIFETIME)
        };
        self.sessions
            .lock()
            .unwrap()
            .retain(|_, session| session.slot.try_lock().is_none_or(|slot| is_fresh(&slot)));
    }

    pub fn permits(&self, peer: Port, http_peer: IpAddr) -> bool {
        match (peer.gid, self.port.last()) {
            (Some(gid), _) => self.config.permits(gid.into(), http_peer),
            (None, Some(own)) if own.state.is_infiniband => {
                own.state.gids.iter().any(|gid| self.config.permits_fabric(gid.address))
            }
            (None, _) => false,
        }
    }

    /// An initiator, and the address of the DC target with this number.
    pub async fn reach_dc(&self, peer: Port, number: u32) -> Result<(Kept<DcInitiator>, DcAddress), Error> {
        let own = self
            .port
            .last()
            .ok_or_else(|| Error::Vanished(self.device.name.clone()))?;
        let handle = self
            .paths
            .next(&own.state, peer)
            .await
            .inspect_err(|_| self.silences.note(peer))?;
        let initiator = self.initiators.take(own).await?;
        Ok((
            initiator,
            DcAddress {
                handle,
                number,
                key: self.config.dc_key,
            },
        ))
    }

    pub fn take_connection(&self, peer: SocketAddr) -> Option<Kept<Dialled>> {
        let take_newest = || {
            let mut connections = self.idle_connections.lock().unwrap();
            let index = connections.iter().rposition(|idle| idle.peer == peer)?;
            connections.remove(index).map(|idle| idle.connection)
        };
        // A client that has gone has disconnected, and another may listen on its port by now.
        std::iter::from_fn(take_newest).find(|connection| connection.is_alive())
    }

    pub fn keep_connection(&self, peer: SocketAddr, connection: Kept<Dialled>) {
        let mut connections = self.idle_connections.lock().unwrap();
        connections.push_back(IdleConnection {
            peer,
            connection,
            since: Instant::now(),
        });
        if connections.len() > IDLE_CONNECTIONS_MAX {
            connections.pop_front();
        }
    }

    /// Connects to a peer whose address has been resolved to this device.
    pub async fn connect(&self, resolved: Dialled) -> Result<Kept<Dialled>, Error> {
        let mut connection = self.workshop.keep(resolved);
        connection.resolve_route(self.config.traffic_class).await?;
        let device = self.device.clone();
        let requested = self
            .workshop
            .maker
            .run(move || connection.request(&device).map(|()| connection));
        let mut connection = requested.await?;
        connection.answered().await?;
        self.workshop
            .maker
            .run(move || connection.establish().map(|()| connection))
            .await
    }
}
