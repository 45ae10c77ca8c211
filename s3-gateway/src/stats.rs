//! Counting and logging requests. Each worker counts for itself.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use hyper::body::Body;
use kantele_runtime::Latencies;
use serde::Serialize;

use crate::access_log::AccessLog;
use crate::http::Response;
use crate::protocol::error::Code;
use crate::transport::window::TokenPayload;

/// What nginx logs when a client hangs up before its answer.
const HUNG_UP: u16 = 499;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Traffic {
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct OperationStats {
    pub requests: u64,
    /// With those that hung up.
    pub client_errors: u64,
    pub server_errors: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Until the response's head.
    #[serde(skip)]
    pub latencies: Latencies,
}

#[derive(Clone, Default, Serialize)]
pub struct Stats {
    pub operations: BTreeMap<&'static str, OperationStats>,
    pub transports: BTreeMap<&'static str, Traffic>,
    /// By reason.
    pub rdma_declines: BTreeMap<String, u64>,
    pub rdma_failures: u64,
    /// By name. No worker fills it in: it belongs to the whole gateway.
    pub rdma_devices: BTreeMap<String, kantele_rdma::DeviceStatus>,
    pub access_log_lines_dropped: u64,
}

impl Traffic {
    fn add(&mut self, other: Self) {
        self.received_bytes += other.received_bytes;
        self.sent_bytes += other.sent_bytes;
    }
}

impl Stats {
    pub(crate) fn plus(mut self, other: Self) -> Self {
        for (name, more) in other.operations {
            let own = self.operations.entry(name).or_default();
            own.requests += more.requests;
            own.client_errors += more.client_errors;
            own.server_errors += more.server_errors;
            own.traffic.add(more.traffic);
            own.latencies.add(&more.latencies);
        }
        other
            .transports
            .into_iter()
            .for_each(|(name, more)| self.transports.entry(name).or_default().add(more));
        other
            .rdma_declines
            .into_iter()
            .for_each(|(reason, more)| *self.rdma_declines.entry(reason).or_default() += more);
        self.rdma_failures += other.rdma_failures;
        self.access_log_lines_dropped += other.access_log_lines_dropped;
        self
    }
}

/// Filled in only for the access log.
#[derive(Default, Serialize)]
pub struct Names {
    pub user: String,
    pub bucket: String,
    pub key: String,
}

/// One request, which is counted when this is dropped. Its fields are those of a line in the access log.
#[derive(Serialize)]
pub struct Exchange<'a> {
    time: String,
    pub request_id: String,
    peer: IpAddr,
    pub operation: &'static str,
    #[serde(flatten)]
    pub names: Option<Names>,
    status: u16,
    pub error: Option<Code>,
    transport: &'static str,
    #[serde(flatten)]
    pub traffic: Traffic,
    declined: Option<String>,
    microseconds: u128,
    #[serde(skip)]
    started: Instant,
    #[serde(skip)]
    sinks: (&'a RefCell<Stats>, Option<Arc<AccessLog>>),
}

impl<'a> Exchange<'a> {
    pub fn begin(id: u64, peer: IpAddr, stats: &'a RefCell<Stats>, log: Option<Arc<AccessLog>>) -> Self {
        Self {
            time: String::new(),
            request_id: format!("{id:016X}"),
            peer,
            operation: "Other",
            names: log.as_ref().map(|_| Names::default()),
            status: HUNG_UP,
            error: None,
            transport: "http",
            traffic: Traffic::default(),
            declined: None,
            microseconds: 0,
            started: Instant::now(),
            sinks: (stats, log),
        }
    }

    pub fn answer(&mut self, Response(response): &Response) {
        (self.status, self.declined) = (
            response.status().as_u16(),
            crate::transport::window::decline_code(response.headers()),
        );
        self.traffic.sent_bytes = response.body().size_hint().lower();
        if let Some(&TokenPayload { transport, bytes }) = response.extensions().get() {
            self.transport = transport;
            *if self.operation == "GetObject" {
                &mut self.traffic.sent_bytes
            } else {
                &mut self.traffic.received_bytes
            } = bytes;
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let (mut stats, elapsed) = (self.sinks.0.borrow_mut(), self.started.elapsed());
        if let Some(log) = self.sinks.1.take() {
            (self.time, self.microseconds) = (format!("{:.3}", jiff::Timestamp::now()), elapsed.as_micros());
            stats.access_log_lines_dropped += u64::from(!log.append(self));
        }
        let operation = stats.operations.entry(self.operation).or_default();
        operation.requests += 1;
        operation.client_errors += u64::from((400..500).contains(&self.status));
        operation.server_errors += u64::from(self.status >= 500);
        operation.traffic.add(self.traffic);
        operation
            .latencies
            .record(elapsed.as_nanos().try_into().unwrap_or(u64::MAX));
        stats.transports.entry(self.transport).or_default().add(self.traffic);
        stats.rdma_failures += u64::from(self.error == Some(Code::RDMATransferFailed));
        if let Some(reason) = self.declined.take() {
            *stats.rdma_declines.entry(reason).or_default() += 1;
        }
    }
}
