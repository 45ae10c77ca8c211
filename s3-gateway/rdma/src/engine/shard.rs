//! From a token to a transfer, on one thread.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::{MutexGuardArc, Semaphore};
use kantele_runtime::{BufferPool, timeout};

use super::adapter::{Adapter, PairedSlot, Session};
use super::choice::Rank;
use super::pace::Pacer;
use super::{Engine, Lease, Link, Pace};
use crate::shared::{self, Grants};
use crate::token::{Endpoint, Peer, Port, Token};
use crate::verbs::{Dialled, QueuePair};
use crate::wire::{RegisteredPool, Wire};
use crate::{Error, Transfer, verbs_transfer};

/// Further requests wait their turn.
const TRANSFERS_MAX: usize = 64;
/// For each device.
const PAIRINGS_MAX: usize = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no RDMA device of this target serves that dialect and reaches the client")]
    NoDevice,
    #[error("the token names {0}, which is neither the HTTP peer's address nor in allowed_subnets")]
    ForeignAddress(String),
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
            Self::ForeignAddress(_) => "foreign_address",
            Self::NoSession => "no_session",
            Self::TooManySessions => "too_many_sessions",
            Self::Failed(_) => "failed",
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
    pacer: Rc<Pacer>,
    grants: Arc<Grants>,
}

impl Shard {
    pub fn new(pool: BufferPool, engine: &Engine) -> Self {
        Self {
            pacer: Pacer::new(&pool),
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

    /// The MTUs that a DC client can meet, each once. Without DC, those of all devices.
    pub fn mtus(&self) -> BTreeSet<u32> {
        let adapters = self.adapters();
        let has_dc = adapters.iter().any(|adapter| adapter.can_do_dc);
        let listed = adapters.iter().filter(|adapter| adapter.can_do_dc == has_dc);
        listed
            .filter_map(|adapter| Some(adapter.port.last()?.state.mtu_bytes))
            .collect()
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
                self.warn_of_distance(&adapter);
                registered.push((adapter, memory));
            }
        }
        Ok(())
    }

    /// Payloads would cross the link between the sockets, which is slower than a fast NIC.
    fn warn_of_distance(&self, adapter: &Adapter) {
        let Some(node) = &adapter.node else { return };
        let (number, core) = (node.number, rustix::thread::sched_getcpu());
        if !node.has_core(core) {
            adapter.warn(format!(
                "S3 core {core} is not on its NUMA node {number}, which has cores {}",
                node.cores
            ));
        } else if self.pool.region().numa_node().is_some_and(|own| own != number) {
            adapter.warn(format!(
                "the buffers of S3 core {core} are not on its NUMA node {number}; add huge pages there"
            ));
        }
    }

    /// Those that have not vanished.
    fn adapters(&self) -> Vec<Arc<Adapter>> {
        let registered = self.registered.borrow();
        let adapters = registered.iter().map(|(adapter, _)| adapter);
        adapters
            .filter(|adapter| adapter.port.last().is_some())
            .cloned()
            .collect()
    }

    /// Returns when no transfer is left, and so the NICs are done with this thread's buffers.
    pub async fn drain(&self) {
        let mut turns = Vec::new();
        while turns.len() < TRANSFERS_MAX {
            turns.push(self.turns.acquire().await);
        }
    }

    pub async fn begin(&self, token: Token, http_peer: IpAddr, access_key: &str) -> Result<Transfer, Refusal> {
        // Requests of one session wait for each other before they take one of the thread's turns.
        let session = if let Peer::Paired(id) = token.peer {
            Some(self.lock_session(id, http_peer).await?)
        } else {
            None
        };
        let turn = self.turns.acquire_arc().await;
        let (adapter, link, destination) = match (token.peer, session) {
            (_, Some((adapter, mut slot))) => {
                let (queue_pair, _) = slot.take().ok_or(Refusal::NoSession)?;
                (adapter, Link::Paired(queue_pair, slot), None)
            }
            (Peer::Dial(listener), _) => {
                let dialled = timeout(CONNECT_TIMEOUT, self.dial(listener, http_peer));
                let (adapter, link) = dialled.await.map_err(Error::from)??;
                (adapter, link, None)
            }
            (Peer::Dc { port, number }, _) => {
                let adapter = self.nearest(port, http_peer, |adapter| adapter.can_do_dc)?;
                let reached = timeout(CONNECT_TIMEOUT, adapter.reach_dc(port, number));
                let (initiator, destination) = reached.await.map_err(Error::from)??;
                (adapter, Link::Dc(initiator), Some(destination))
            }
            (Peer::Shared(id), _) => {
                let hold = self.grants.find(id, access_key).ok_or(Refusal::NoSession)?;
                return Ok(Transfer::Shared(shared::Transfer::new(
                    hold,
                    token.window,
                    self.pool.clone(),
                    turn,
                )?));
            }
            (Peer::Paired(_), None) => unreachable!("its session was locked above"),
        };
        let registered = self.registered.borrow();
        let (_, memory) = registered
            .iter()
            .find(|(own, _)| Arc::ptr_eq(own, &adapter))
            .ok_or(Refusal::NoDevice)?;
        let lease = Lease {
            adapter,
            destination,
            _turn: turn,
        };
        let wire = Wire::new(link, memory.clone(), token.window, lease);
        Ok(Transfer::Verbs(verbs_transfer::Transfer::new(wire)))
    }

    /// How far a download by this transfer should read ahead. `None` if it goes over no link.
    pub fn pace(&self, transfer: &mut Transfer) -> Option<Rc<Pace>> {
        let Transfer::Verbs(transfer) = transfer else {
            return None;
        };
        let port = transfer.wire().lease().adapter.port.last()?;
        let pace = Rc::new(self.pacer.begin(port.link_bytes_per_second));
        transfer.wire().follow(pace.clone());
        Some(pace)
    }

    /// The devices that serve a dialect and may reach a peer.
    fn candidates(
        &self,
        peer: impl Display,
        serves: impl Fn(&Adapter) -> bool,
        permits: impl Fn(&Adapter) -> bool,
    ) -> Result<Vec<Arc<Adapter>>, Refusal> {
        let mut adapters = self.adapters();
        adapters.retain(|adapter| serves(adapter));
        if adapters.is_empty() {
            return Err(Refusal::NoDevice);
        }
        adapters.retain(|adapter| permits(adapter));
        if adapters.is_empty() {
            Err(Refusal::ForeignAddress(peer.to_string()))
        } else {
            Ok(adapters)
        }
    }

    /// Of several, the one of the best [`Rank`]. Equals share the load.
    fn nearest(
        &self,
        port: Port,
        http_peer: IpAddr,
        serves: impl Fn(&Adapter) -> bool,
    ) -> Result<Arc<Adapter>, Refusal> {
        let mut adapters = self.candidates(port, serves, |adapter| adapter.permits(port, http_peer))?;
        if adapters.len() == 1 {
            return Ok(adapters.swap_remove(0));
        }
        fastrand::shuffle(&mut adapters);
        let ranked = adapters.into_iter().filter_map(|adapter| {
            let own = adapter.port.last()?;
            Some((
                Rank::new(&own.state, adapter.config.route(), port, adapter.silences.of(port)),
                adapter,
            ))
        });
        let (_, best) = ranked
            .min_by(|(one, _), (other, _)| one.cmp(other))
            .ok_or(Refusal::NoDevice)?;
        Ok(best)
    }

    async fn dial(&self, listener: SocketAddr, http_peer: IpAddr) -> Result<(Arc<Adapter>, Link), Refusal> {
        let adapters = self.candidates(
            listener.ip(),
            |_| true,
            |adapter| adapter.config.permits(listener.ip(), http_peer),
        )?;
        for adapter in &adapters {
            if let Some(connection) = adapter.take_connection(listener) {
                return Ok((adapter.clone(), Link::Dialled(listener, connection)));
            }
        }
        let resolved = Dialled::resolve(listener).await?;
        let adapter = adapters
            .into_iter()
            .find(|adapter| resolved.is_on(&adapter.device))
            .ok_or(Refusal::NoDevice)?;
        let connection = adapter.connect(resolved).await?;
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
        let adapter = self.nearest(
            Port {
                lid: peer.lid,
                gid: Some(peer.gid),
            },
            http_peer,
            |adapter| adapter.config.allow_rc_shim,
        )?;
        let _turn = self.turns.acquire().await;
        if adapter.sessions.lock().unwrap().len() >= PAIRINGS_MAX {
            return Err(Refusal::TooManySessions);
        }
        let session = crate::random_id().map_err(|cause| Error::Call {
            call: "getrandom",
            cause,
        })?;
        let (device, route, sequence) = (
            adapter.device.clone(),
            adapter.config.route(),
            fastrand::u32(1..1 << 24),
        );
        let workshop = adapter.workshop.clone();
        let paired = adapter.workshop.resolver.run(move || {
            let queue_pair = workshop.keep(QueuePair::unpaired(&device, false, route)?);
            queue_pair.pair(peer, peer_sequence, sequence, route)?;
            Ok::<_, Error>((
                queue_pair.endpoint(device.gid_towards(peer.gid, route)?.address),
                queue_pair,
            ))
        });
        let (endpoint, queue_pair) = timeout(CONNECT_TIMEOUT, paired).await.map_err(Error::from)??;
        let slot = Arc::new(async_lock::Mutex::new(Some((queue_pair, Instant::now()))));

        adapter
            .sessions
            .lock()
            .unwrap()
            .insert(session, Session { http_peer, slot });
        Ok(Pairing {
            session,
            endpoint,
            sequence,
        })
    }

    pub fn unpair(&self, id: u128, http_peer: IpAddr) {
        for adapter in self.adapters() {
            adapter
                .sessions
                .lock()
                .unwrap()
                .retain(|&own, session| own != id || session.http_peer != http_peer);
        }
    }
}
