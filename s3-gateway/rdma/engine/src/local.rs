//! From a token to a transfer, on one thread.
//!
//! Invariants:
//! - While a request waits for its peer to be found or to accept a connection, it holds no buffer and no turn on the
//!   wire.
//! - Downloads and uploads, and verbs and shared memory, have turns of their own. So no download waits for an upload
//!   that a drive holds up, and no shared memory waits for a NIC.
//! - A transfer keeps its turn for as long as a NIC may use its buffers.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::{BufferPool, sleep, timeout};
use kantele_shm_server::{Grants, ShmWindow, WindowError};
use kantele_token::{Endpoint, Peer, Port, Token};
use kantele_verbs::Dialled;

use crate::device::{Adapter, Kept, Pairing, resolve_address};
use crate::engine::Engine;
use crate::error::{Error, Refusal};
use crate::local_devices::LocalDevices;
use crate::transfer::{Lease, Link, Pacer, ShmTransfer, VerbsTransfer, WindowDownload, WindowUpload, Wire};
use crate::turns::{ClientId, Limits, Turn, Turns};

/// A turn on the wire is the right to have one buffer posted. With buffers of 256 KiB, one client has 16 MiB in flight,
/// which is 335 us at 400 Gb/s. With the spare turns, both directions together leave 48 buffers of a pool of 256 to
/// HTTP and shared memory.
const WIRE_LIMITS: Limits = Limits {
    total: 96,
    client_max: 64,
};
/// A turn is one transfer through shared memory.
const SHM_LIMITS: Limits = WIRE_LIMITS;
/// A turn is one connection that is being made or used. Each costs a queue pair and a descriptor, but no buffer.
const CONNECTION_LIMITS: Limits = Limits {
    total: 256,
    client_max: WIRE_LIMITS.client_max,
};
/// The turns on the wire, and the connections, that one machine cannot take from the others.
const SPARE_TURNS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// Who has sent a token.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub http_peer: IpAddr,
    pub access_key: &'a str,
}

/// The turns of one direction.
struct Lane {
    wire: Rc<Turns>,
    connections: Rc<Turns>,
    shm: Rc<Turns>,
}

impl Lane {
    fn new() -> Self {
        Self {
            wire: Turns::new(WIRE_LIMITS, SPARE_TURNS),
            connections: Turns::new(CONNECTION_LIMITS, SPARE_TURNS),
            shm: Turns::new(SHM_LIMITS, 0),
        }
    }

    fn is_idle(&self) -> bool {
        self.wire.are_all_free() && self.connections.are_all_free() && self.shm.are_all_free()
    }
}

enum Transfer {
    Verbs(VerbsTransfer),
    Shm(ShmTransfer),
}

/// One thread's part of the engine: its buffers, registered with each device, and its clients' turns.
pub struct LocalEngine {
    pool: BufferPool,
    write_buffers: BufferPool,
    devices: LocalDevices,
    grants: Arc<Grants>,
    downloads: Lane,
    uploads: Lane,
    /// For the shim's connect calls.
    pairings: Rc<Turns>,
    pacer: Rc<Pacer>,
}

impl LocalEngine {
    /// `write_buffers` is the share of the pool that uploads fill.
    pub fn new(pool: BufferPool, write_buffers: BufferPool, engine: &Engine) -> Self {
        assert_eq!(pool.region().start(), write_buffers.region().start());
        Self {
            pacer: Pacer::new(&pool),
            pool,
            write_buffers,
            devices: LocalDevices::default(),
            grants: engine.grants(),
            downloads: Lane::new(),
            uploads: Lane::new(),
            pairings: Turns::new(WIRE_LIMITS, 0),
        }
    }

    /// Call this after the engine's devices have changed. Transfers that are running keep theirs.
    pub fn follow(&self, engine: &Engine) -> Result<(), Error> {
        self.devices.follow(engine.adapters(), &self.pool)
    }

    /// Returns when no transfer is left, and so the NICs are done with this thread's buffers.
    pub async fn drain(&self) {
        while !(self.downloads.is_idle() && self.uploads.is_idle() && self.pairings.are_all_free()) {
            sleep(DRAIN_INTERVAL).await;
        }
    }

    /// The names of the dialects that some device serves.
    pub fn dialects(&self) -> Vec<&'static str> {
        let adapters = self.devices.present();
        let mut dialects = Vec::new();
        if adapters.iter().any(|adapter| adapter.can_do_dc) {
            dialects.push("dc");
        }
        if !adapters.is_empty() {
            dialects.push("rc");
        }
        if adapters.iter().any(|adapter| adapter.config.allow_rc_shim) {
            dialects.push("shim");
        }
        dialects
    }

    /// The MTUs that a DC client can meet. Without DC, those of all devices.
    pub fn mtus(&self) -> BTreeSet<u32> {
        let mut adapters = self.devices.present();
        if adapters.iter().any(|adapter| adapter.can_do_dc) {
            adapters.retain(|adapter| adapter.can_do_dc);
        }
        let ports = adapters.iter().filter_map(|adapter| adapter.port.last());
        ports.map(|port| port.state.mtu_bytes).collect()
    }

    /// The socket on which clients can hand over shared memory.
    pub fn shm_socket(&self) -> Option<PathBuf> {
        self.grants.socket()
    }

    /// Gets ready to send `bytes`, which the token's window must be able to hold.
    pub async fn begin_download(
        &self,
        token: Token,
        bytes: u64,
        caller: Caller<'_>,
    ) -> Result<WindowDownload, Refusal> {
        let download = match self.begin(&self.downloads, token, bytes, caller).await? {
            Transfer::Verbs(transfer) => WindowDownload::by_verbs(transfer, bytes, &self.pacer),
            Transfer::Shm(transfer) => WindowDownload::by_shm(transfer),
        };
        Ok(download)
    }

    /// Gets ready to fetch all of the token's window.
    pub async fn begin_upload(&self, token: Token, caller: Caller<'_>) -> Result<WindowUpload, Refusal> {
        let transfer = self.begin(&self.uploads, token, token.window.bytes, caller).await?;
        let buffers = self.write_buffers.clone();
        let upload = match transfer {
            Transfer::Verbs(transfer) => WindowUpload::by_verbs(transfer, buffers),
            Transfer::Shm(transfer) => WindowUpload::by_shm(transfer, buffers),
        };
        Ok(upload)
    }

    async fn begin(&self, lane: &Lane, token: Token, bytes: u64, caller: Caller<'_>) -> Result<Transfer, Refusal> {
        let http_peer = caller.http_peer;
        let client = ClientId::new(http_peer, token.peer);
        let (link, lease) = match token.peer {
            Peer::Dc { port, number } => self.link_by_dc(lane, client, port, number, http_peer).await?,
            Peer::Dial(listener) => self.link_by_dialling(lane, client, listener, http_peer).await?,
            Peer::Paired(session) => self.link_by_session(lane, client, session, http_peer).await?,
            Peer::Shm(id) => {
                let grant = self.grants.find(id, caller.access_key).ok_or(Refusal::NoSession)?;
                let window = match ShmWindow::new(grant, token.window, bytes) {
                    Ok(window) => window,
                    Err(WindowError::Revoked | WindowError::Shrunk) => return Err(Refusal::NoSession),
                    Err(error) => return Err(Error::from(error).into()),
                };
                let turn = lane.shm.take(client).await?;
                window.budget_untouched_pages().await.map_err(Refusal::UntouchedPages)?;
                return Ok(Transfer::Shm(ShmTransfer::new(window, turn)));
            }
        };
        let memory = self.devices.memory_of(&lease.adapter).ok_or(Refusal::NoDevice)?;
        let wire = Wire::new(link, lease, memory, token.window);
        Ok(Transfer::Verbs(VerbsTransfer::new(wire)))
    }

    async fn link_by_dc(
        &self,
        lane: &Lane,
        client: ClientId,
        port: Port,
        number: u32,
        http_peer: IpAddr,
    ) -> Result<(Link, Lease), Refusal> {
        let adapter = self.devices.nearest(port, http_peer, |adapter| adapter.can_do_dc)?;
        let destination = in_time(adapter.dc_address(port, number)).await?;
        // An initiator is the target's own, so getting one does not wait for the peer.
        let turn = lane.wire.take(client).await?;
        let initiator = in_time(adapter.take_initiator()).await?;

        let mut lease = Lease::new(adapter, turn);
        lease.destination = Some(destination);
        Ok((Link::Dc(initiator), lease))
    }

    async fn link_by_dialling(
        &self,
        lane: &Lane,
        client: ClientId,
        listener: SocketAddr,
        http_peer: IpAddr,
    ) -> Result<(Link, Lease), Refusal> {
        let mut connection_turn = lane.connections.take(client).await?;
        let dialling = self.dial(listener, http_peer, &mut connection_turn);
        let Ok(dialled) = timeout(CONNECT_TIMEOUT, dialling).await else {
            connection_turn.note_silence();
            return Err(Error::TimedOut.into());
        };
        let (adapter, connection) = dialled?;
        let turn = lane.wire.take(client).await?;

        let mut lease = Lease::new(adapter, turn);
        lease.connection_turn = Some(connection_turn);
        Ok((Link::Dialled { listener, connection }, lease))
    }

    /// Takes an idle connection to the listener, or else makes one. Only a new connection is an answer of the peer's.
    async fn dial(
        &self,
        listener: SocketAddr,
        http_peer: IpAddr,
        turn: &mut Turn,
    ) -> Result<(Arc<Adapter>, Kept<Dialled>), Refusal> {
        let permits_listener = |adapter: &Adapter| adapter.config.permits(listener.ip(), http_peer);
        let adapters = self.devices.candidates(listener.ip(), |_| true, permits_listener)?;
        for adapter in &adapters {
            if let Some(connection) = adapter.connections.take_idle(listener) {
                return Ok((adapter.clone(), connection));
            }
        }
        let resolved = resolve_address(listener).await?;
        let chosen = adapters.into_iter().find(|adapter| resolved.is_on(&adapter.device));
        let adapter = chosen.ok_or(Refusal::NoDevice)?;
        let connection = adapter.connections.connect(resolved).await?;
        turn.note_answer();
        Ok((adapter, connection))
    }

    async fn link_by_session(
        &self,
        lane: &Lane,
        client: ClientId,
        id: u128,
        http_peer: IpAddr,
    ) -> Result<(Link, Lease), Refusal> {
        let find = |adapter: Arc<Adapter>| Some((adapter.sessions.find(id, http_peer)?, adapter));
        let found = self.devices.present().into_iter().find_map(find);
        let (slot, adapter) = found.ok_or(Refusal::NoSession)?;
        // The requests of one session wait for each other before they take a turn.
        let mut slot = slot.lock_arc().await;
        let turn = lane.wire.take(client).await?;
        let queue_pair = slot.take().ok_or(Refusal::NoSession)?;
        Ok((Link::Paired { queue_pair, slot }, Lease::new(adapter, turn)))
    }

    /// Serves the shim's connect call.
    pub async fn pair(&self, peer: Endpoint, peer_sequence: u32, http_peer: IpAddr) -> Result<Pairing, Refusal> {
        let allows_shim = |adapter: &Adapter| adapter.config.allow_rc_shim;
        let adapter = self.devices.nearest(peer.address(), http_peer, allows_shim)?;
        let _turn = self.pairings.take(ClientId::of_shim(http_peer)).await?;
        if !adapter.sessions.have_room_for(http_peer) {
            return Err(Refusal::TooManySessions);
        }
        Ok(in_time(adapter.sessions.open(peer, peer_sequence, http_peer)).await?)
    }

    /// Serves the shim's disconnect call.
    pub fn unpair(&self, id: u128, http_peer: IpAddr) {
        for adapter in self.devices.present() {
            adapter.sessions.close(id, http_peer);
        }
    }
}

/// Gives a step of connecting its deadline.
async fn in_time<T>(step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(CONNECT_TIMEOUT, step).await?
}
