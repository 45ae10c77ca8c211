//! A device with its settings, its port's state, and the queue pairs of each dialect.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use kantele_token::Port;
use kantele_verbs::{DcAddress, DcInitiator, Device};
use serde::Serialize;

use super::choice::{Rank, Silences, share_subnet_prefix};
use super::connections::Connections;
use super::initiators::Initiators;
use super::paths::Paths;
use super::policy::DeviceConfig;
use super::port_watch::{PortWatch, Sighting};
use super::sessions::Sessions;
use super::topology::NumaNode;
use super::workshop::{Kept, Workshop};
use crate::error::Error;

/// How a device is doing.
#[derive(Clone, Serialize)]
pub struct DeviceStatus {
    /// `up`, `down` or `vanished`.
    pub state: &'static str,
    pub mtu: Option<u32>,
    pub warnings: Vec<String>,
}

pub struct Adapter {
    pub config: DeviceConfig,
    pub device: Arc<Device>,
    pub node: Option<NumaNode>,
    pub port: Arc<PortWatch>,
    pub workshop: Workshop,
    /// What the operator should know about how the device is set up. Each warning has been logged.
    warnings: Mutex<Vec<String>>,

    // For cuObject.
    pub can_do_dc: bool,
    pub initiators: Arc<Initiators>,
    paths: Arc<Paths>,
    pub silences: Silences,

    /// For hipobj-rc-v3.
    pub connections: Connections,
    /// For the shim.
    pub sessions: Sessions,
}

/// Finds out whether a device has DC. Not every mlx5 device does, and only making an initiator tells.
fn probe_dc(device: &Device, initiators: &Initiators) -> bool {
    if !device.is_mlx5() {
        return false;
    }
    match initiators.make() {
        Ok(initiator) => {
            initiators.give_back(initiator);
            true
        }
        // The interface may get its address later.
        Err(kantele_verbs::Error::NoGid(_)) => true,
        Err(cause) => {
            log::warn!("RDMA device {:?} cannot do DC: {cause}", device.name);
            false
        }
    }
}

impl Adapter {
    /// Opens a device, which blocks.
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
            node: NumaNode::of(&device),
            port: PortWatch::new(&device)?,
            warnings: Mutex::default(),
            can_do_dc,
            initiators,
            paths: Paths::new(&device, route, &workshop),
            silences: Silences::default(),
            connections: Connections::new(&device, route, &workshop),
            sessions: Sessions::new(&device, route, &workshop),
            device,
            workshop,
        })
    }

    pub fn warn(&self, warning: String) {
        log::warn!("RDMA device {:?}: {warning}", self.device.name);
        self.warnings.lock().unwrap().push(warning);
    }

    pub fn status(&self) -> DeviceStatus {
        let port = self.port.last();
        let state = match &port {
            Some(port) if port.state.is_active => "up",
            Some(_) => "down",
            None => "vanished",
        };
        DeviceStatus {
            state,
            mtu: port.map(|port| port.state.mtu_bytes),
            warnings: self.warnings.lock().unwrap().clone(),
        }
    }

    /// Looks at the port, and lets go of what is stale. This does not block: the workshop destroys whatever goes.
    pub fn sweep(&self) {
        self.port.refresh(&self.workshop.maker);
        if self.can_do_dc
            && let Some(port) = self.port.last()
        {
            self.initiators.sweep(&port.state);
            self.paths.sweep(&port.state);
        }
        self.silences.sweep();
        self.connections.sweep();
        self.sessions.sweep();
    }

    /// Whether a token from this HTTP peer may make the device send to this port.
    pub fn permits(&self, peer: Port, http_peer: IpAddr) -> bool {
        if let Some(gid) = peer.gid {
            return self.config.permits(gid.into(), http_peer);
        }
        let Some(own) = self.port.last() else {
            return false;
        };
        own.state.is_infiniband && own.state.gids.iter().any(|gid| self.config.permits_fabric(gid.address))
    }

    /// How well the device suits a peer, unless the device has vanished.
    pub fn rank_for(&self, peer: Port) -> Option<Rank> {
        let own = self.port.last()?;
        Some(Rank::new(&own.state, self.config.route(), peer, self.silences.of(peer)))
    }

    pub fn shares_subnet_prefix_with(&self, other: &Self) -> bool {
        match (self.port.last(), other.port.last()) {
            (Some(own), Some(other)) => share_subnet_prefix(&own.state, &other.state),
            _ => false,
        }
    }

    fn present_port(&self) -> Result<Arc<Sighting>, Error> {
        let vanished = || kantele_verbs::Error::Vanished(self.device.name.clone()).into();
        self.port.last().ok_or_else(vanished)
    }

    /// Finds the way to the DC target of this number.
    pub async fn dc_address(&self, peer: Port, number: u32) -> Result<DcAddress, Error> {
        let own = self.present_port()?;
        match self.paths.next(&own.state, peer).await {
            Ok(handle) => Ok(DcAddress {
                handle,
                number,
                key: self.config.dc_key,
            }),
            Err(error) => {
                self.silences.note(peer);
                Err(error)
            }
        }
    }

    pub async fn take_initiator(&self) -> Result<Kept<DcInitiator>, Error> {
        Ok(self.initiators.take(self.present_port()?).await?)
    }
}
