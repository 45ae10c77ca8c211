//! From a token to a connection: the server's devices, and the queue pairs that are kept between requests.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use async_lock::{MutexGuardArc, Semaphore, SemaphoreGuardArc};
use kantele_runtime::{BufferPool, Helper, timeout};

use crate::shared::{self, Grants};
use crate::token::{Endpoint, Peer, Port, Token};
use crate::verbs::{DcAddress, Device, Dialled, QueuePair};
use crate::verbs_transfer::{self, RegisteredPool};
use crate::{DeviceConfig, Error, Transfer};

/// For each thread. Further requests wait their turn.
const TRANSFERS_MAX: usize = 64;
/// For each device, as are the next two.
const IDLE_LINKS_MAX: usize = 256;
const DC_ADDRESSES_MAX: usize = 4096;
const PAIRINGS_MAX: usize = 1024;
const IDLE_LINK_LIFETIME: Duration = Duration::from_secs(60);
/// The shim's client pairs again after 120 s of its own.
const IDLE_PAIRING_LIFETIME: Duration = Duration::from_secs(300);
const UNREACHABLE_LIFETIME: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no RDMA device of this target serves that dialect and reaches the client")]
    NoDevice,
    #[error("the token names an address that is neither the HTTP peer's nor in allowed_subnets")]
    ForeignAddress,
    #[error("the RDMA session or the shared memory does not exist, or is another client's")]
    NoSession,
    #[error("there are too many RDMA sessions")]
    TooManySessions,
    /// The others decline a token; this is a failure.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl Refusal {
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoDevice => "no_device",
            Self::ForeignAddress => "foreign_address",
            Self::NoSession => "no_session",
            Self::TooManySessions => "too_many_sessions",
            Self::Failed(_) => "failed",
        }
    }
}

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
type PairedSlot = Option<(QueuePair, Instant)>;

struct Session {
    http_peer: IpAddr,
    slot: Arc<async_lock::Mutex<PairedSlot>>,
}

struct Adapter {
    config: DeviceConfig,
    device: Arc<Device>,
    can_do_dc: bool,
    /// Peers that could not be resolved, and when. Each try holds the helper for a second.
    unreachable: Arc<Mutex<HashMap<Port, Instant>>>,
    /// Oldest first.
    idle: Mutex<VecDeque<(Link, Instant)>>,
    dc_addresses: Mutex<HashMap<Port, (DcAddress, Instant)>>,
    sessions: Mutex<HashMap<u128, Session>>,
    /// For the calls that wait for the kernel to resolve a neighbour.
    helper: Helper,
}

impl Adapter {
    fn take_idle(&self, fits: impl Fn(&Link) -> bool) -> Option<Link> {
        let mut idle = self.idle.lock().unwrap();
        let index = idle.iter().rposition(|(link, _)| fits(link))?;
        idle.remove(index).map(|(link, _)| link)
    }

    fn permits(&self, port: Port, http_peer: IpAddr) -> bool {
        let whole_fabric =
            || self.device.gids().is_ok_and(|gids| gids.iter().any(|gid| self.config.permits_fabric(gid.address)));
        port.gid.map_or_else(
            || self.device.is_infiniband && whole_fabric(),
            |gid| self.config.permits(gid.into(), http_peer),
        )
    }

    async fn dc_link(&self, port: Port, number: u32) -> Result<Link, Error> {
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
    adapter: Arc<Adapter>,
    slot: Option<MutexGuardArc<PairedSlot>>,
    _turn: SemaphoreGuardArc,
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

/// The server's answer to the shim's connect call.
pub struct Pairing {
    pub session: u128,
    pub endpoint: Endpoint,
    pub sequence: u32,
}

/// One thread's part of the engine: its buffers, registered with each device.
pub struct Shard {
    pool: BufferPool,
    registered: RefCell<Vec<(Arc<Adapter>, Rc<RegisteredPool>)>>,
    turns: Arc<Semaphore>,
    grants: Arc<Grants>,
}

impl Shard {
    pub fn new(pool: BufferPool, engine: &Engine) -> Self {
        Self {
            pool,
            registered: RefCell::default(),
            turns: Arc::new(Semaphore::new(TRANSFERS_MAX)),
            grants: engine.grants.clone(),
        }
    }

    pub fn dialects(&self) -> Vec<&'static str> {
        let adapters = self.adapters();
        let has = |dialect: &&str| {
            adapters.iter().any(|adapter| match *dialect {
                "dc" => adapter.can_do_dc,
                "shim" => adapter.config.allow_rc_shim,
                _ => true,
            })
        };
        ["dc", "rc", "shim"].into_iter().filter(has).collect()
    }

    pub fn shared_memory_socket(&self) -> Option<std::path::PathBuf> {
        self.grants.sockets.lock().unwrap().first().cloned()
    }

    /// Call this after the engine's devices have changed. Transfers that are running keep theirs.
    pub fn follow(&self, engine: &Engine) -> Result<(), Error> {
        let (adapters, mut registered) = (engine.adapters(), self.registered.borrow_mut());
        registered.retain(|(own, _)| adapters.iter().any(|adapter| Arc::ptr_eq(own, adapter)));
        for adapter in adapters {
            if !registered.iter().any(|(own, _)| Arc::ptr_eq(own, &adapter)) {
                let memory = Rc::new(RegisteredPool::new(&adapter.device, self.pool.clone())?);
                registered.push((adapter, memory));
            }
        }
        Ok(())
    }

    fn adapters(&self) -> Vec<Arc<Adapter>> {
        self.registered.borrow().iter().map(|(adapter, _)| adapter.clone()).collect()
    }

    pub async fn begin(&self, token: Token, http_peer: IpAddr, access_key: &str) -> Result<Transfer, Refusal> {
        // Requests of one session wait for each other before they take one of the thread's turns.
        let session =
            if let Peer::Paired(id) = token.peer { Some(self.lock_session(id, http_peer).await?) } else { None };
        let turn = self.turns.acquire_arc().await;
        let (adapter, link, slot) = match (token.peer, session) {
            (_, Some((adapter, mut slot))) => {
                let (queue_pair, _) = slot.take().ok_or(Refusal::NoSession)?;
                (adapter, Link::Paired(queue_pair), Some(slot))
            }
            (Peer::Dial(listener), _) => {
                let (adapter, link) =
                    timeout(CONNECT_TIMEOUT, self.dial(listener, http_peer)).await.map_err(Error::from)??;
                (adapter, link, None)
            }
            (Peer::Dc { port, number }, _) => {
                let adapter = self.nearest(port, http_peer, |adapter| adapter.can_do_dc)?;
                let link = timeout(CONNECT_TIMEOUT, adapter.dc_link(port, number)).await.map_err(Error::from)??;
                (adapter, link, None)
            }
            (Peer::Shared(id), _) => {
                let hold = self.grants.find(id, access_key).ok_or(Refusal::NoSession)?;
                return Ok(Transfer::Shared(shared::Transfer::new(hold, token.window, self.pool.clone(), turn)?));
            }
            (Peer::Paired(_), None) => unreachable!("its session was locked above"),
        };
        let registered = self.registered.borrow();
        let (_, memory) = registered.iter().find(|(own, _)| Arc::ptr_eq(own, &adapter)).ok_or(Refusal::NoDevice)?;
        let lease = Lease { adapter, slot, _turn: turn };
        Ok(Transfer::Verbs(verbs_transfer::Transfer::new(link, memory.clone(), token.window, lease)))
    }

    /// The devices that serve a dialect and may reach a peer.
    fn candidates(
        &self,
        serves: impl Fn(&Adapter) -> bool,
        permits: impl Fn(&Adapter) -> bool,
    ) -> Result<Vec<Arc<Adapter>>, Refusal> {
        let mut adapters = self.adapters();
        adapters.retain(|adapter| serves(adapter));
        let refusal = if adapters.is_empty() { Refusal::NoDevice } else { Refusal::ForeignAddress };
        adapters.retain(|adapter| permits(adapter));
        if adapters.is_empty() { Err(refusal) } else { Ok(adapters) }
    }

    /// Of several, the one whose address is closest to the peer's. Equals share the load.
    fn nearest(
        &self,
        port: Port,
        http_peer: IpAddr,
        serves: impl Fn(&Adapter) -> bool,
    ) -> Result<Arc<Adapter>, Refusal> {
        let mut adapters = self.candidates(serves, |adapter| adapter.permits(port, http_peer))?;
        if adapters.len() > 1 {
            fastrand::shuffle(&mut adapters);
            let gid = port.gid.unwrap_or(Ipv6Addr::UNSPECIFIED);
            adapters.sort_by_cached_key(|adapter| match adapter.device.gid_towards(gid, adapter.config.route()) {
                // Behind the subnet's prefix, InfiniBand's GIDs say nothing about where a port is.
                Ok(own) => own.distance(gid).max(if adapter.device.is_infiniband { 64 } else { 0 }),
                Err(_) => u32::MAX,
            });
        }
        Ok(adapters.swap_remove(0))
    }

    async fn dial(&self, listener: SocketAddr, http_peer: IpAddr) -> Result<(Arc<Adapter>, Link), Refusal> {
        let adapters = self.candidates(|_| true, |adapter| adapter.config.permits(listener.ip(), http_peer))?;
        for adapter in &adapters {
            // A client that has gone has disconnected, and another may listen on its port by now.
            while let Some(link) = adapter.take_idle(|link| matches!(link, Link::Dialled(peer, _) if *peer == listener))
            {
                if matches!(&link, Link::Dialled(_, connection) if connection.is_alive()) {
                    return Ok((adapter.clone(), link));
                }
            }
        }
        let resolved = Dialled::resolve(listener).await?;
        let adapter = adapters.into_iter().find(|adapter| resolved.is_on(&adapter.device)).ok_or(Refusal::NoDevice)?;
        let connection = resolved.connect(&adapter.device, adapter.config.traffic_class).await?;
        Ok((adapter, Link::Dialled(listener, connection)))
    }

    async fn lock_session(
        &self,
        id: u128,
        http_peer: IpAddr,
    ) -> Result<(Arc<Adapter>, MutexGuardArc<PairedSlot>), Refusal> {
        let find = |adapter: Arc<Adapter>| {
            let slot = adapter
                .sessions
                .lock()
                .unwrap()
                .get(&id)
                .filter(|session| session.http_peer == http_peer)?
                .slot
                .clone();
            Some((adapter, slot))
        };
        let (adapter, slot) = self.adapters().into_iter().find_map(find).ok_or(Refusal::NoSession)?;
        Ok((adapter, slot.lock_arc().await))
    }

    /// Always with a fresh queue pair: some NICs cannot connect a used one again.
    pub async fn pair(&self, peer: Endpoint, peer_sequence: u32, http_peer: IpAddr) -> Result<Pairing, Refusal> {
        let adapter = self
            .nearest(Port { lid: peer.lid, gid: Some(peer.gid) }, http_peer, |adapter| adapter.config.allow_rc_shim)?;
        let _turn = self.turns.acquire().await;
        if adapter.sessions.lock().unwrap().len() >= PAIRINGS_MAX {
            return Err(Refusal::TooManySessions);
        }
        let session = crate::random_id().map_err(|cause| Error::Call { call: "getrandom", cause })?;
        let (device, route, sequence) = (adapter.device.clone(), adapter.config.route(), fastrand::u32(1..1 << 24));
        let paired = adapter.helper.run(move || {
            let queue_pair = QueuePair::unpaired(&device, false)?;
            queue_pair.pair(peer, peer_sequence, sequence, route)?;
            Ok::<_, Error>((queue_pair.endpoint(device.gid_towards(peer.gid, route)?.address), queue_pair))
        });
        let (endpoint, queue_pair) = timeout(CONNECT_TIMEOUT, paired).await.map_err(Error::from)??;
        let slot = Arc::new(async_lock::Mutex::new(Some((queue_pair, Instant::now()))));

        adapter.sessions.lock().unwrap().insert(session, Session { http_peer, slot });
        Ok(Pairing { session, endpoint, sequence })
    }

    pub fn unpair(&self, id: u128, http_peer: IpAddr) {
        for adapter in self.adapters() {
            adapter.sessions.lock().unwrap().retain(|&own, session| own != id || session.http_peer != http_peer);
        }
    }
}

/// The devices that a gateway serves RDMA on, and the shared memory that it has been granted.
#[derive(Default)]
pub struct Engine {
    adapters: RwLock<Vec<Arc<Adapter>>>,
    pub(crate) grants: Arc<Grants>,
}

impl Engine {
    fn adapters(&self) -> Vec<Arc<Adapter>> {
        self.adapters.read().unwrap().clone()
    }

    pub fn devices(&self) -> Vec<DeviceConfig> {
        self.adapters().iter().map(|adapter| adapter.config.clone()).collect()
    }

    pub fn add(&self, config: DeviceConfig) -> Result<(), Error> {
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
        self.adapters.write().unwrap().push(Arc::new(Adapter {
            config,
            device,
            can_do_dc,
            unreachable,
            idle,
            dc_addresses,
            sessions,
            helper,
        }));
        Ok(())
    }

    /// Returns whether it was there.
    pub fn remove(&self, device: &str) -> bool {
        self.adapters.write().unwrap().extract_if(.., |adapter| adapter.config.device == device).count() > 0
    }

    /// Lets go of what has ended or has not been used for long. Call it every few seconds.
    pub fn sweep(&self) {
        for adapter in self.adapters() {
            adapter.idle.lock().unwrap().retain(|(link, since)| {
                since.elapsed() < IDLE_LINK_LIFETIME
                    && !matches!(link, Link::Dialled(_, connection) if !connection.is_alive())
            });
            adapter.unreachable.lock().unwrap().retain(|_, since| since.elapsed() < UNREACHABLE_LIFETIME);
            // A handle holds the peer's MAC address, which can change.
            adapter.dc_addresses.lock().unwrap().retain(|_, (_, since)| since.elapsed() < IDLE_LINK_LIFETIME);
            let is_fresh =
                |slot: &PairedSlot| slot.as_ref().is_some_and(|(_, since)| since.elapsed() < IDLE_PAIRING_LIFETIME);
            adapter
                .sessions
                .lock()
                .unwrap()
                .retain(|_, session| session.slot.try_lock().is_none_or(|slot| is_fresh(&slot)));
        }
    }
}
