//! Telling a client that its payload has gone through its window.

use kantele_runtime::Device;
use kantele_token::receipt::{self, Receipt};
use kantele_token::{BYTES_MOVED, DIAL_REPLY, REPLY};

use super::carrier::Carrier;
use crate::context::Context;
use crate::http::Response;
use crate::stats::{Traffic, WindowUse};

/// The header in which a cuObject client names itself, and expects to hear its name back.
pub const AGENT_HEADER: &str = "x-amz-rdma-agent";
pub const CUOBJECT_AGENT: &str = "cuobj";

#[derive(Clone, Copy)]
pub enum Direction {
    Upload,
    Download,
}

/// A transfer whose last completion is in. Only then may the client be answered: the response is its sole signal.
pub struct Moved {
    pub(super) carrier: Carrier,
    pub(super) names_agent: bool,
    /// The name under which the transfer is counted.
    pub(super) transport: &'static str,
    pub(super) direction: Direction,
    pub(super) bytes: u64,
    /// The digest of a download, if the client asked for one.
    pub(super) receipt: Option<Receipt>,
}

impl Moved {
    /// Adds the headers that the client's dialect expects, and notes the transfer for the statistics.
    pub fn confirm<D: Device>(self, context: &Context<'_, D>, response: Response) -> Response {
        context.window_use.set(WindowUse::Moved {
            transport: self.transport,
            traffic: self.traffic(),
        });
        let status = response.status().as_u16();
        let bytes = self.bytes;
        let response = response
            .with("content-length", 0)
            .with_optional(receipt::RESPONSE_HEADER, self.receipt.as_ref().map(Receipt::finish));
        match self.carrier {
            Carrier::Dial => response.with(DIAL_REPLY, format_args!("{status}:{bytes:016x}")),
            Carrier::Standard | Carrier::StatusOnly => response
                .with(REPLY, status)
                .with(BYTES_MOVED, bytes)
                .with("x-amz-rdma-bytes", bytes)
                .with_optional(AGENT_HEADER, self.names_agent.then_some(CUOBJECT_AGENT)),
        }
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        match self.direction {
            Direction::Upload => traffic.received_bytes = self.bytes,
            Direction::Download => traffic.sent_bytes = self.bytes,
        }
        traffic
    }
}
