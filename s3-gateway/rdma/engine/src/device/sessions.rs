//! A device's sessions of elbencho's shim, each of which is a queue pair that was connected ahead of its requests.
//!
//! Invariants:
//! - Only the HTTP peer that opened a session can use it or close it.
//! - A session serves one transfer at a time, and none after one has failed.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kantele_token::Endpoint;
use kantele_verbs::{Access, Device, QueuePair, Route};

use super::workshop::{Kept, Workshop};
use crate::error::Error;
use crate::turns::Limits;

/// The sessions of a device are shared among HTTP peers by the same rule as turns are.
const LIMITS: Limits = Limits {
    total: 1280,
    client_max: 1024,
};
/// The shim's client pairs again after 120 s of its own.
const IDLE_LIFETIME: Duration = Duration::from_secs(300);
/// Packet sequence numbers have 24 bits, and the shim never starts from 0.
const FIRST_SEQUENCES: std::ops::Range<u32> = 1..1 << 24;

/// The server's answer to the shim's connect call.
pub struct Pairing {
    pub session: u128,
    pub endpoint: Endpoint,
    /// The packet sequence number from which the server sends.
    pub sequence: u32,
}

/// Where a session's queue pair lies between transfers. A transfer keeps the slot locked.
pub struct SessionSlot {
    /// `None` while a transfer has the queue pair, and for good if that transfer failed.
    queue_pair: Option<Kept<QueuePair>>,
    idle_since: Instant,
}

impl SessionSlot {
    pub fn take(&mut self) -> Option<Kept<QueuePair>> {
        self.queue_pair.take()
    }

    pub fn put_back(&mut self, queue_pair: Kept<QueuePair>) {
        assert!(self.queue_pair.is_none());
        self.queue_pair = Some(queue_pair);
        self.idle_since = Instant::now();
    }
}

struct Session {
    http_peer: IpAddr,
    slot: Arc<async_lock::Mutex<SessionSlot>>,
}

impl Session {
    fn is_worth_keeping(&self) -> bool {
        match self.slot.try_lock() {
            Some(slot) => slot.queue_pair.is_some() && slot.idle_since.elapsed() < IDLE_LIFETIME,
            // A transfer is using it.
            None => true,
        }
    }
}

pub struct Sessions {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    by_id: Mutex<HashMap<u128, Session>>,
}

/// Knowing a session's id is what allows its use, so the id must not be guessed.
fn secret_id() -> Result<u128, kantele_verbs::Error> {
    let mut id = [0; 16];
    let filled = getrandom::fill(&mut id).map_err(|cause| io::Error::other(cause.to_string()));
    filled.map_err(kantele_verbs::Error::of_call("getrandom"))?;
    Ok(u128::from_ne_bytes(id))
}

impl Sessions {
    pub fn new(device: &Arc<Device>, route: Route, workshop: &Workshop) -> Self {
        Self {
            device: device.clone(),
            route,
            workshop: workshop.clone(),
            by_id: Mutex::default(),
        }
    }

    /// Whether this peer may open another session. Those that are being opened at this moment do not count.
    pub fn have_room_for(&self, http_peer: IpAddr) -> bool {
        let by_id = self.by_id.lock().unwrap();
        let held = by_id.values().filter(|session| session.http_peer == http_peer).count();
        LIMITS.admit(held, LIMITS.total.saturating_sub(by_id.len()))
    }

    /// Opens a session, always with a fresh queue pair: some NICs cannot connect a used one again.
    pub async fn open(&self, peer: Endpoint, peer_sequence: u32, http_peer: IpAddr) -> Result<Pairing, Error> {
        let id = secret_id()?;
        let sequence = fastrand::u32(FIRST_SEQUENCES);
        let device = self.device.clone();
        let route = self.route;
        let workshop = self.workshop.clone();
        let paired = self.workshop.resolver.run(move || -> Result<_, Error> {
            let queue_pair = workshop.keep(QueuePair::unpaired(&device, Access::Local, route)?);
            queue_pair.pair(peer, peer_sequence, sequence, route)?;
            let own_gid = device.gid_towards(peer.gid, route)?;
            Ok((queue_pair.endpoint(own_gid.address), queue_pair))
        });
        let (endpoint, queue_pair) = paired.await?;

        let slot = SessionSlot {
            queue_pair: Some(queue_pair),
            idle_since: Instant::now(),
        };
        let slot = Arc::new(async_lock::Mutex::new(slot));
        self.by_id.lock().unwrap().insert(id, Session { http_peer, slot });
        Ok(Pairing {
            session: id,
            endpoint,
            sequence,
        })
    }

    pub fn find(&self, id: u128, http_peer: IpAddr) -> Option<Arc<async_lock::Mutex<SessionSlot>>> {
        let by_id = self.by_id.lock().unwrap();
        let session = by_id.get(&id)?;
        (session.http_peer == http_peer).then(|| session.slot.clone())
    }

    pub fn close(&self, id: u128, http_peer: IpAddr) {
        let mut by_id = self.by_id.lock().unwrap();
        if by_id.get(&id).is_some_and(|session| session.http_peer == http_peer) {
            by_id.remove(&id);
        }
    }

    pub fn sweep(&self) {
        let mut by_id = self.by_id.lock().unwrap();
        by_id.retain(|_, session| session.is_worth_keeping());
    }
}
