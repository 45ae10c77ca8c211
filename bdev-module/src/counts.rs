//! What an export has done. Each session counts in a place of its own, so reactors share no cache line.
//!
//! Invariants:
//! - A session's counts are either among the running ones or in the sum of the ended ones, so a total never falls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kantele_runtime::Latencies;
use serde::Serialize;

/// The counters of a session, or of an export.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub reads: u64,
    pub writes: u64,
    /// Requests of any kind that failed or were refused.
    pub errors: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Bytes that went straight between the client's memory and the device.
    pub direct_bytes: u64,
    /// Bytes that were copied by way of a bounce buffer.
    pub bounced_bytes: u64,
    /// A latency runs from the poll that starts a request to the one that completes it.
    #[serde(skip)]
    pub read_latencies: Latencies,
    #[serde(skip)]
    pub write_latencies: Latencies,
}

impl Counts {
    fn add(&mut self, other: &Self) {
        self.reads += other.reads;
        self.writes += other.writes;
        self.errors += other.errors;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
        self.direct_bytes += other.direct_bytes;
        self.bounced_bytes += other.bounced_bytes;
        self.read_latencies.add(&other.read_latencies);
        self.write_latencies.add(&other.write_latencies);
    }
}

/// Where a session publishes its counts, once for each batch.
pub type SessionCounts = Arc<Mutex<Counts>>;

/// The counts of all the sessions that an export has had.
#[derive(Default)]
pub struct ExportCounts(Mutex<AllSessions>);

#[derive(Default)]
struct AllSessions {
    /// The sum over the sessions that have ended.
    ended: Counts,
    /// By the session's id.
    running: BTreeMap<u64, SessionCounts>,
}

impl ExportCounts {
    /// Makes a place for the counts of a new session.
    pub fn join(&self, session: u64) -> SessionCounts {
        let counts = SessionCounts::default();
        let previous = self.0.lock().unwrap().running.insert(session, counts.clone());
        assert!(previous.is_none(), "a session joins once");
        counts
    }

    /// Moves the counts of a session into the sum of those that have ended.
    pub fn leave(&self, session: u64) {
        let mut sessions = self.0.lock().unwrap();
        let counts = sessions.running.remove(&session).expect("the session has joined");
        sessions.ended.add(&counts.lock().unwrap());
    }

    /// The sum over all sessions, ended or running.
    pub fn total(&self) -> Counts {
        let sessions = self.0.lock().unwrap();
        let mut total = sessions.ended;
        for counts in sessions.running.values() {
            total.add(&counts.lock().unwrap());
        }
        total
    }
}
