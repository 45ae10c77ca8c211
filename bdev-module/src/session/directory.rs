//! The exports that are on offer and the sessions that are running, as every thread sees them.
//!
//! Invariants:
//! - No lock here is taken for an I/O, or held across an `await`.
//! - A session's id is never used again.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kantele_runtime::{Stop, StopToken};
use serde::Serialize;

use crate::export::Export;
use crate::socket::Endpoint;

/// An export, with the places at which clients may ask for it.
pub struct Offer<D> {
    pub export: Arc<Export<D>>,
    pub endpoints: Vec<Endpoint>,
    /// Ends all sessions of the export.
    pub sessions: Stop,
}

/// The exports, by id.
pub struct Offers<D>(Mutex<BTreeMap<String, Offer<D>>>);

impl<D> Default for Offers<D> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<D> Offers<D> {
    pub fn contains(&self, id: &str) -> bool {
        self.0.lock().unwrap().contains_key(id)
    }

    /// Adds an export whose id is not in use.
    pub fn insert(&self, offer: Offer<D>) {
        let id = offer.export.config.id.clone();
        let previous = self.0.lock().unwrap().insert(id, offer);
        assert!(previous.is_none(), "ids are unique");
    }

    pub fn remove(&self, id: &str) -> Option<Offer<D>> {
        self.0.lock().unwrap().remove(id)
    }

    /// The export that a client at this endpoint asks for, and a token that says when the export is deleted.
    pub fn find(&self, endpoint: &Endpoint, id: &str) -> Option<(Arc<Export<D>>, StopToken)> {
        let offers = self.0.lock().unwrap();
        let offer = offers.get(id)?;
        if !offer.endpoints.contains(endpoint) {
            return None;
        }
        Some((offer.export.clone(), offer.sessions.token()))
    }

    /// Whether any export is offered at this endpoint.
    pub fn use_endpoint(&self, endpoint: &Endpoint) -> bool {
        let offers = self.0.lock().unwrap();
        offers.values().any(|offer| offer.endpoints.contains(endpoint))
    }

    /// The exports, in the order of their ids.
    pub fn exports(&self) -> Vec<Arc<Export<D>>> {
        let offers = self.0.lock().unwrap();
        offers.values().map(|offer| offer.export.clone()).collect()
    }
}

/// An entry of `gusli_get_sessions`.
#[derive(Clone, Serialize)]
pub struct SessionStatus {
    pub id: u64,
    pub export: String,
    /// The name that the client gave in its hello.
    pub client: String,
    pub pid: i32,
    pub uid: u32,
    /// Whether the session speaks the lock-free extension.
    pub extended: bool,
    /// How many buffers the client has registered, the refused ones included.
    pub buffers: usize,
    /// The size of the buffers that were not refused.
    pub buffer_bytes: u64,
}

struct ListedSession {
    /// `None` until the session's hello is answered.
    status: Option<SessionStatus>,
    /// Ends the session. It is `None` once that has been asked for.
    stop: Option<Stop>,
}

/// The sessions, by id.
#[derive(Default)]
pub struct Sessions(Mutex<BTreeMap<u64, ListedSession>>);

impl Sessions {
    /// Enters a new session, and returns its id and a token that says when it is to end.
    pub fn add(&self) -> (u64, StopToken) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let stop = Stop::default();
        let token = stop.token();
        let session = ListedSession {
            status: None,
            stop: Some(stop),
        };
        self.0.lock().unwrap().insert(id, session);
        (id, token)
    }

    pub fn publish(&self, status: &SessionStatus) {
        let mut sessions = self.0.lock().unwrap();
        let session = sessions.get_mut(&status.id).expect("the session has been added");
        session.status = Some(status.clone());
    }

    pub fn remove(&self, id: u64) {
        self.0.lock().unwrap().remove(&id);
    }

    /// Takes the means of ending a session. Only the first caller gets it.
    pub fn take_stop(&self, id: u64) -> Option<Stop> {
        self.0.lock().unwrap().get_mut(&id)?.stop.take()
    }

    /// The sessions whose hello has been answered, in the order of their ids.
    pub fn statuses(&self) -> Vec<SessionStatus> {
        let sessions = self.0.lock().unwrap();
        sessions.values().filter_map(|session| session.status.clone()).collect()
    }
}
