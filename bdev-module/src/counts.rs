//! What an export has done. Each session counts in a place of its own, so reactors share no cache line.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kantele_runtime::Latencies;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub reads: u64,
    pub writes: u64,
    pub errors: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub direct_bytes: u64,
    pub bounced_bytes: u64,
    /// From the poll that starts a request to the one that completes it.
    #[serde(skip)]
    pub read_latencies: Latencies,
    #[serde(skip)]
    pub write_latencies: Latencies,
}

impl Counts {
    fn plus(mut self, other: &Self) -> Self {
        self.reads += other.reads;
        self.writes += other.writes;
        self.errors += other.errors;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
        self.direct_bytes += other.direct_bytes;
        self.bounced_bytes += other.bounced_bytes;
        self.read_latencies.add(&other.read_latencies);
        self.write_latencies.add(&other.write_latencies);
        self
    }
}

pub type SessionCounts = Arc<Mutex<Counts>>;

/// Those of the sessions that have ended, and of each that has not.
#[derive(Default)]
pub struct ExportCounts(Mutex<(Counts, BTreeMap<u64, SessionCounts>)>);

impl ExportCounts {
    pub fn join(&self, session: u64) -> SessionCounts {
        self.0.lock().unwrap().1.entry(session).or_default().clone()
    }

    pub fn leave(&self, session: u64) {
        let (ended, running) = &mut *self.0.lock().unwrap();
        *ended = running
            .remove(&session)
            .iter()
            .fold(*ended, |total, counts| total.plus(&counts.lock().unwrap()));
    }

    pub fn total(&self) -> Counts {
        let (ended, running) = &*self.0.lock().unwrap();
        running
            .values()
            .fold(*ended, |total, counts| total.plus(&counts.lock().unwrap()))
    }
}
