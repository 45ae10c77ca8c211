//! One RDMA device of the server, and the queue pairs that it keeps between requests.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_lock::{MutexGuardArc, SemaphoreGuardArc};
use kantele_runtime::Helper;

use crate::token::Port;
use crate::verbs::{DcAddress, Device, Dialled, QueuePair};
use crate::{DeviceConfig, Error};

const IDLE_LINKS_MAX: usize = 256;
const DC_ADDRESSES_MAX: usize = 4096;
const IDLE_LINK_LIFETIME: Duration = Duration::from_secs(60);
/// The shim's client pairs again after 120 s of its own.
const IDLE_PAIRING_LIFETIME: Duration = Duration::from_secs(300);
const UNREACHABLE_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) enum Link {
    Dialled(SocketAddr, Dialled),
    Dc(QueuePair, DcAddress),
    Paired(QueuePair),
}

impl Link {
    pub fn parts(&mut self) -> (&mut QueuePair, Option<&DcAddress>) {
        match self {
            Self::Dialled(_, connection) => (connection.queue_pair(), None),
            Self::Dc(initiator, destination) => (initiator, Some(destination)),
            Self::Paired(queue_pair) => (queue_pair, None),
        }
    }
}

/// Empty while a transfer has the queue pair, and for good if that transfer failed.
pub(crate) type PairedSlot = Option<(QueuePair, Instant)>;

pub(crate) struct Session {
    pub http_peer: IpAddr,
    pub slot: Arc<async_lock::Mutex<PairedSlot>>,
}

pub(crate) struct Adapter {
    pub config: DeviceConfig,
    pub device: Arc<Device>,
    pub can_do_dc: bool,
    /// Peers that could not be resolved, and when. Each try holds the helper for a second.
    pub unreachable: Arc<Mutex<HashMap<Port, Instant>>>,
    /// Oldest first.
    pub idle: Mutex<VecDeque<(Link, Instant)>>,
    pub dc_addresses: Mutex<HashMap<Port, (DcAddress, Instant)>>,
    pub sessions: Mutex<HashMap<u128, Session>>,
    /// For the calls that wait for the kernel to resolve a neighbour.
    pub helper: Helper,
}

impl Adapter {
    pub fn open(config: DeviceConfig) -> Result<Self, Error> {
        let device = Device::open(&config.device, config.port)?;
        if config.gid_index.is_some() {
            device.gid_towards(Ipv6Addr::UNSPECIFIED, config.route())?;
        }
        // Not every mlx5 device has DC.
        let can_do_dc = device.is_mlx5()
            && device.gids()?.iter().filter(|gid| gid.is_routable).take(1).all(|gid| {
                let probe =
                    QueuePair::dc_initiator(&device, Port { lid: device.lid, gid: Some(gid.address) }, config.route());
                probe.inspect_err(|cause| log::warn!("RDMA device {:?} cannot do DC: {cause}", device.name)).is_ok()
            });
        let dialects =
            if can_do_dc { "cuObject and hipobj-rc-v3" } else { "hipobj-rc-v3; cuObject needs a ConnectX NIC" };
        log::info!("port {} of RDMA device {:?} serves {dialects}", device.port, device.name);
        let helper = Helper::new("rdma-setup").map_err(|cause| Error::Call { call: "pthread_create", cause })?;
        let (unreachable, idle, dc_addresses, sessions) = Default::default();
        Ok(Self { config, device, can_do_dc, unreachable, idle, dc_addresses, sessions, helper })
    }

    pub fn sweep(&self) {
        self.idle.lock().unwrap().retain(|(link, since)| {
            since.elapsed() < IDLE_LINK_LIFETIME
                && !matches!(link, Link::Dialled(_, connection) if !connection.is_alive())
        });
        self.unreachable.lock().unwrap().retain(|_, since| since.elapsed() < UNREACHABLE_LIFETIME);
        // A handle holds the peer's MAC address, which can change.
        self.dc_addresses.lock().unwrap().retain(|_, (_, since)| since.elapsed() < IDLE_LINK_LIFETIME);
        let is_fresh =
            |slot: &PairedSlot| slot.as_ref().is_some_and(|(_, since)| since.elapsed() < IDLE_PAIRING_LIFETIME);
        self.sessions.lock().unwrap().retain(|_, session| session.slot.try_lock().is_none_or(|slot| is_fresh(&slot)));
    }

    pub fn take_idle(&self, fits: impl Fn(&Link) -> bool) -> Option<Link> {
        let mut idle = self.idle.lock().unwrap();
        let index = idle.iter().rposition(|(link, _)| fits(link))?;
        idle.remove(index).map(|(link, _)| link)
    }

    pub fn permits(&self, port: Port, http_peer: IpAddr) -> bool {
        let whole_fabric =
            || self.device.gids().is_ok_and(|gids| gids.iter().any(|gid| self.config.permits_fabric(gid.address)));
        port.gid.map_or_else(
            || self.device.is_infiniband && whole_fabric(),
            |gid| self.config.permits(gid.into(), http_peer),
        )
    }

    pub async fn dc_link(&self, port: Port, number: u32) -> Result<Link, Error> {
        let (device, route, key) = (self.device.clone(), self.config.route(), self.config.dc_key);
        let unreachable = self.unreachable.clone();
        let cached = self.dc_addresses.lock().unwrap().get(&port).map(|(address, _)| address.clone());
        let idle = self.take_idle(|link| matches!(link, Link::Dc(..)));
        let link = match (cached, idle) {
            (Some(mut address), Some(Link::Dc(initiator, _))) => {
                address.number = number;
                return Ok(Link::Dc(initiator, address));
            }
            (_, idle) => self.helper.run(move || {
                if unreachable.lock().unwrap().contains_key(&port) {
                    return Err(Error::TimedOut);
                }
                let address = DcAddress::new(&device, port, number, key, route).inspect_err(|_| {
                    unreachable.lock().unwrap().insert(port, Instant::now());
                })?;
                let Some(Link::Dc(initiator, _)) = idle else {
                    return Ok((QueuePair::dc_initiator(&device, port, route)?, address));
                };
                Ok::<_, Error>((initiator, address))
            }),
        };
        let (initiator, address) = link.await?;
        let mut addresses = self.dc_addresses.lock().unwrap();
        if addresses.len() < DC_ADDRESSES_MAX {
            addresses.insert(port, (address.clone(), Instant::now()));
        }
        Ok(Link::Dc(initiator, address))
    }
}

/// A transfer's turn, and where its link goes afterwards.
pub(crate) struct Lease {
    pub adapter: Arc<Adapter>,
    pub slot: Option<MutexGuardArc<PairedSlot>>,
    pub _turn: SemaphoreGuardArc,
}

impl Lease {
    pub fn give_back(self, link: Link) {
        match (link, self.slot) {
            (Link::Paired(queue_pair), Some(mut slot)) => *slot = Some((queue_pair, Instant::now())),
            (link, _) => {
                let mut idle = self.adapter.idle.lock().unwrap();
                idle.push_back((link, Instant::now()));
                let evicted = (idle.len() > IDLE_LINKS_MAX).then(|| idle.pop_front());
                drop(idle);
                drop(evicted);
            }
        }
    }
}
