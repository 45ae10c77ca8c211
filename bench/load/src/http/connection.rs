//! One connection with one request at a time, and the checks of its answer.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, ensure};
use mio::net::TcpStream;
use rustix::net::sockopt::set_tcp_quickack;

use super::requests::{Request, Requests};

const HEADERS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 64 << 10;
/// How much of a wrong answer its error shows.
const SHOWN_BYTES_MAX: usize = 1500;

/// What one step has led to.
pub enum Progress {
    /// Nothing more can be done until the socket has an event.
    Blocked,
    /// Another step may get further.
    Moved,
    /// The whole answer has come, to the request that was due then.
    Answered { due: Instant },
}

pub struct Connection {
    pub stream: TcpStream,
    /// Whether the socket has had an event for reading since it was last found empty.
    pub may_have_input: bool,
    request: Request,
    /// When the request in flight was due. It is `None` between requests.
    due: Option<Instant>,
    sent_bytes: usize,
    /// The start of an answer whose head has come in pieces.
    partial_head: Vec<u8>,
    /// The bytes of the answer's body that are still to come. It is `None` until the head is whole.
    awaited_bytes: Option<usize>,
}

/// Checks the start of an answer, and returns the length of its head if that is whole.
fn checked_head_bytes(received: &[u8], body_bytes: usize) -> anyhow::Result<Option<usize>> {
    let shown = || String::from_utf8_lossy(&received[..received.len().min(SHOWN_BYTES_MAX)]);
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut answer = httparse::Response::new(&mut headers);
    let status = answer
        .parse(received)
        .with_context(|| format!("not HTTP: {}", shown()))?;
    let httparse::Status::Complete(head_bytes) = status else {
        ensure!(received.len() < HEAD_BYTES_MAX, "a head has no end: {}", shown());
        return Ok(None);
    };
    ensure!(answer.code == Some(200), "the status is not 200: {}", shown());
    let mut headers = answer.headers.iter();
    let length = headers.find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let announced = length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
    ensure!(
        announced == Some(body_bytes),
        "the body's length is not {body_bytes}: {}",
        shown()
    );
    Ok(Some(head_bytes))
}

impl Connection {
    pub fn open(address: SocketAddr) -> anyhow::Result<Self> {
        let stream = std::net::TcpStream::connect(address).with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream: TcpStream::from_std(stream),
            may_have_input: false,
            request: Request::default(),
            due: None,
            sent_bytes: 0,
            partial_head: Vec::new(),
            awaited_bytes: None,
        })
    }

    /// Takes the next request. Its first bytes go out with the next step.
    pub fn begin(&mut self, requests: &mut Requests, due: Instant) {
        assert!(self.due.is_none());
        requests.make_next(&mut self.request);
        self.due = Some(due);
        self.sent_bytes = 0;
    }

    /// Sends or receives at most once, and no more of a body than `scratch` holds.
    pub fn step(&mut self, body_bytes: &[u8], scratch: &mut [u8]) -> anyhow::Result<Progress> {
        let Some(due) = self.due else {
            return Ok(Progress::Blocked);
        };
        // Input comes first, since a server may refuse an upload before it has read the body.
        if self.may_have_input {
            return self.receive(scratch, due);
        }
        if self.is_sent() {
            return Ok(Progress::Blocked);
        }
        self.send(body_bytes, scratch.len())
    }

    fn is_sent(&self) -> bool {
        self.sent_bytes == self.request.head.len() + self.request.body.len()
    }

    fn send(&mut self, body_bytes: &[u8], slice_bytes: usize) -> anyhow::Result<Progress> {
        let sent_of_head = self.sent_bytes.min(self.request.head.len());
        let head = &self.request.head[sent_of_head..];
        let body = &body_bytes[self.request.body.clone()][self.sent_bytes - sent_of_head..];
        let body = &body[..body.len().min(slice_bytes)];
        let result = if body.is_empty() {
            self.stream.write(head)
        } else {
            self.stream.write_vectored(&[IoSlice::new(head), IoSlice::new(body)])
        };
        match result {
            Ok(count) => self.sent_bytes += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Progress::Blocked),
            Err(error) => return Err(error).context("cannot send a request"),
        }
        Ok(if self.is_sent() {
            Progress::Blocked
        } else {
            Progress::Moved
        })
    }

    fn receive(&mut self, scratch: &mut [u8], due: Instant) -> anyhow::Result<Progress> {
        let count = match self.stream.read(scratch) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.may_have_input = false;
                return Ok(if self.is_sent() {
                    Progress::Blocked
                } else {
                    Progress::Moved
                });
            }
            Err(error) => return Err(error).context("an answer was cut short"),
        };
        ensure!(count > 0, "an answer was cut short: the server has hung up");
        let is_start = self.awaited_bytes.is_none();
        self.take(&scratch[..count])?;
        if self.awaited_bytes != Some(0) {
            if is_start {
                // A server with Nagle's algorithm would hold the rest back for the 40 ms of a delayed acknowledgement.
                set_tcp_quickack(&self.stream, true)?;
            }
            return Ok(Progress::Moved);
        }
        ensure!(
            self.is_sent(),
            "the server has answered before it had the request's body"
        );
        self.awaited_bytes = None;
        self.may_have_input = false;
        self.due = None;
        Ok(Progress::Answered { due })
    }

    /// Counts bytes that have come towards the answer.
    fn take(&mut self, received: &[u8]) -> anyhow::Result<()> {
        if let Some(awaited) = self.awaited_bytes {
            return self.take_body(awaited, received.len());
        }
        let mut joined = std::mem::take(&mut self.partial_head);
        let mut start = received;
        if !joined.is_empty() {
            joined.extend(received);
            start = &joined;
        }
        match checked_head_bytes(start, self.request.answer_body_bytes)? {
            Some(head_bytes) => self.take_body(self.request.answer_body_bytes, start.len() - head_bytes)?,
            None => self.partial_head = start.to_vec(),
        }
        Ok(())
    }

    fn take_body(&mut self, awaited: usize, count: usize) -> anyhow::Result<()> {
        ensure!(count <= awaited, "a body is longer than its head says");
        self.awaited_bytes = Some(awaited - count);
        Ok(())
    }
}
