//! Counting requests, and describing them to the access log. Each worker counts for itself.
//!
//! Invariants:
//! - Every request is counted once, when its [`RequestRecord`] is dropped. So one whose client hangs up is counted too.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::Latencies;
use serde::Serialize;

use crate::access_log::AccessLog;
use crate::protocol::error::Code;

/// The status of a request whose client hung up before its answer. nginx logs the same.
const HUNG_UP: u16 = 499;
/// The name under which requests are counted that are none of the named operations.
pub const OTHER_OPERATION: &str = "Other";
/// The name of the transport of payloads that travel in HTTP bodies.
pub const HTTP_TRANSPORT: &str = "http";

#[derive(Clone, Copy, Default, Serialize)]
pub struct Traffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

impl Traffic {
    fn add(&mut self, other: Self) {
        self.received_bytes += other.received_bytes;
        self.sent_bytes += other.sent_bytes;
    }
}

#[derive(Clone, Default, Serialize)]
pub struct OperationStats {
    pub requests: u64,
    /// Requests that got a 4xx status, and those whose client hung up.
    pub client_errors: u64,
    pub server_errors: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// The times from a request's head to its response's head.
    #[serde(skip)]
    pub latencies: Latencies,
}

impl OperationStats {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.client_errors += other.client_errors;
        self.server_errors += other.server_errors;
        self.traffic.add(other.traffic);
        self.latencies.add(&other.latencies);
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Stats {
    pub operations: BTreeMap<&'static str, OperationStats>,
    pub transports: BTreeMap<&'static str, Traffic>,
    /// The number of declined tokens, by reason.
    pub rdma_declines: BTreeMap<String, u64>,
    pub rdma_failures: u64,
    /// The state of each RDMA device, by name. No worker fills it in: it belongs to the whole gateway.
    pub rdma_devices: BTreeMap<String, kantele_rdma::DeviceStatus>,
    pub access_log_lines_dropped: u64,
}

impl Stats {
    /// Adds the counts of one worker.
    pub(crate) fn plus(mut self, worker: Self) -> Self {
        for (name, operation) in worker.operations {
            self.operations.entry(name).or_default().add(&operation);
        }
        for (name, traffic) in worker.transports {
            self.transports.entry(name).or_default().add(traffic);
        }
        for (reason, count) in worker.rdma_declines {
            *self.rdma_declines.entry(reason).or_default() += count;
        }
        self.rdma_failures += worker.rdma_failures;
        self.access_log_lines_dropped += worker.access_log_lines_dropped;
        self
    }

    fn count(&mut self, outcome: &Outcome, elapsed: Duration) {
        let operation = self.operations.entry(outcome.operation).or_default();
        operation.requests += 1;
        match outcome.status {
            400..500 => operation.client_errors += 1,
            500.. => operation.server_errors += 1,
            _ => {}
        }
        operation.traffic.add(outcome.traffic);
        let nanoseconds = elapsed.as_nanos().try_into().unwrap_or(u64::MAX);
        operation.latencies.record(nanoseconds);

        let transport = self.transports.entry(outcome.transport).or_default();
        transport.add(outcome.traffic);
        if outcome.error == Some(Code::RDMATransferFailed) {
            self.rdma_failures += 1;
        }
        if let Some(reason) = outcome.declined {
            *self.rdma_declines.entry(reason.into()).or_default() += 1;
        }
    }
}

/// What became of a request's offer of a window. The request's source or sink notes it.
#[derive(Clone, Copy, Default)]
pub enum WindowUse {
    /// No window was offered, or the request failed.
    #[default]
    Unused,
    /// The window was declined, for the reason with this code.
    Declined(&'static str),
    /// The payload went through the window.
    Moved { transport: &'static str, traffic: Traffic },
}

/// Who made a request, and about what.
#[derive(Default, Serialize)]
pub struct Names {
    pub user: String,
    pub bucket: String,
    pub key: String,
}

/// What is counted about a request.
#[derive(Serialize)]
struct Outcome {
    operation: &'static str,
    status: u16,
    error: Option<Code>,
    transport: &'static str,
    #[serde(flatten)]
    traffic: Traffic,
    declined: Option<&'static str>,
}

/// One line of the access log.
#[derive(Serialize)]
struct LogLine<'a> {
    time: String,
    request_id: &'a str,
    peer: IpAddr,
    #[serde(flatten)]
    names: &'a Option<Names>,
    #[serde(flatten)]
    outcome: &'a Outcome,
    microseconds: u128,
}

/// What is known about one request so far. Dropping the record counts and logs the request.
pub struct RequestRecord<'a> {
    pub request_id: String,
    pub operation: &'static str,
    /// Present only if there is an access log, since nothing else needs the names.
    pub names: Option<Names>,
    pub status: u16,
    pub error: Option<Code>,
    /// The bytes in the HTTP bodies of the request and of its response.
    pub body_traffic: Traffic,
    pub window_use: Cell<WindowUse>,
    pub peer: IpAddr,
    started: Instant,
    stats: &'a RefCell<Stats>,
    log: Option<&'a Arc<AccessLog>>,
}

fn request_id_text(id: u64) -> String {
    // With the letter, no client's XML parser takes the id for a number.
    ["R", hex::Buffer::<8>::new().format_upper(&id.to_be_bytes())].concat()
}

impl<'a> RequestRecord<'a> {
    pub fn begin(id: u64, peer: IpAddr, stats: &'a RefCell<Stats>, log: Option<&'a Arc<AccessLog>>) -> Self {
        Self {
            request_id: request_id_text(id),
            operation: OTHER_OPERATION,
            names: log.is_some().then(Names::default),
            status: HUNG_UP,
            error: None,
            body_traffic: Traffic::default(),
            window_use: Cell::default(),
            peer,
            started: Instant::now(),
            stats,
            log,
        }
    }

    fn outcome(&self) -> Outcome {
        let mut outcome = Outcome {
            operation: self.operation,
            status: self.status,
            error: self.error,
            transport: HTTP_TRANSPORT,
            traffic: self.body_traffic,
            declined: None,
        };
        match self.window_use.get() {
            WindowUse::Unused => {}
            WindowUse::Declined(reason) => outcome.declined = Some(reason),
            WindowUse::Moved { transport, traffic } => {
                outcome.transport = transport;
                outcome.traffic = traffic;
            }
        }
        outcome
    }
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        let elapsed = self.started.elapsed();
        let outcome = self.outcome();
        let mut stats = self.stats.borrow_mut();
        stats.count(&outcome, elapsed);

        let Some(log) = self.log else { return };
        let line = LogLine {
            time: format!("{:.3}", jiff::Timestamp::now()),
            request_id: &self.request_id,
            peer: self.peer,
            names: &self.names,
            outcome: &outcome,
            microseconds: elapsed.as_micros(),
        };
        if log.append(&line).is_err() {
            stats.access_log_lines_dropped += 1;
        }
    }
}
