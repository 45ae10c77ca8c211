//! Moving requests through one connection's rings, once the server has answered the hello.
//!
//! Invariants:
//! - A request is pushed only when the server has the rings and all of the request's memory.
//! - `in_flight` is the number of requests that the table has as started, and is within the server's limit.
//! - A completion is untrusted: its token must name a request that is in flight.

use gusli_wire::{Completion, DeviceDescription, Failure, IN_FLIGHT_MAX, Message, Opcode, Range, Submission};

use super::lists::{ScatterLists, range_of};
use super::registry::{Purpose, Registry};
use super::rings::ClientRings;
use super::socket::Socket;
use crate::error::Error;
use crate::region::Backing;
use crate::request::{Operation, Request, Segment};
use crate::request_table::{RequestTable, SlotId};

/// The server has sent what no server should.
pub struct Violation;

/// A request's token is its slot plus one, since a stock server aborts on a token of zero.
#[inline]
fn token_of(slot: SlotId) -> u64 {
    slot.0 as u64 + 1
}

/// The slot that a token names. A token that was never given out names a slot that is not in use.
#[inline]
fn slot_of(token: u64) -> SlotId {
    SlotId(usize::try_from(token.wrapping_sub(1)).unwrap_or(usize::MAX))
}

/// A submission that has no scatter list.
#[inline]
fn plain_submission(slot: SlotId, opcode: Opcode, range: Range) -> Submission {
    Submission {
        range,
        opcode,
        is_scatter: false,
        token: token_of(slot),
    }
}

pub struct Session {
    pub rings: ClientRings,
    pub registry: Registry,
    lists: ScatterLists,
    description: DeviceDescription,
    are_rings_registered: bool,
    in_flight: u16,
    in_flight_max: u16,
}

impl Session {
    pub fn new(description: DeviceDescription) -> Result<Self, Error> {
        let (rings, backing) = if description.is_extended {
            (ClientRings::lock_free()?, Backing::Sealed)
        } else {
            (ClientRings::stock()?, Backing::Named)
        };
        Ok(Self {
            rings,
            registry: Registry::new(&description),
            lists: ScatterLists::new(backing),
            description,
            are_rings_registered: false,
            in_flight: 0,
            in_flight_max: description.in_flight_max.clamp(1, IN_FLIGHT_MAX),
        })
    }

    /// Returns whether the server has the rings. If it has not, this takes the next step towards that.
    pub fn register_rings(&mut self, socket: &Socket) -> Result<bool, Error> {
        if !self.are_rings_registered {
            self.are_rings_registered = self.registry.ensure(&self.rings.region, Purpose::Rings, socket)?;
        }
        Ok(self.are_rings_registered)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.are_rings_registered && self.in_flight < self.in_flight_max
    }

    /// Whether the server owes a completion or a reply.
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.registry.is_waiting()
    }

    /// Whether a queued request would have to wait for neither a completion nor a reply.
    pub fn can_start_more(&self) -> bool {
        self.has_room() && !self.registry.is_waiting()
    }

    /// Pushes queued requests in order, until one has to wait.
    pub fn start(&mut self, requests: &mut RequestTable, socket: &Socket) -> Result<(), Violation> {
        while self.has_room()
            && let Some((slot, request)) = requests.next_queued()
        {
            match self.submission(slot, request, socket) {
                Ok(Some(submission)) => {
                    self.rings.push(submission);
                    self.in_flight += 1;
                    requests.start_next();
                }
                Ok(None) => break,
                Err(error) => requests.fail_next(error),
            }
        }
        let needs_doorbell = self.rings.publish().map_err(|_| Violation)?;
        if needs_doorbell {
            // A socket that is full holds doorbells enough.
            socket.send(Message::Submitted);
        }
        Ok(())
    }

    /// The ring entry for a request, or `None` until the server has all of the request's memory.
    #[inline]
    fn submission(&mut self, slot: SlotId, request: &Request, socket: &Socket) -> Result<Option<Submission>, Error> {
        let opcode = match request.operation {
            Operation::Read => Opcode::Read,
            Operation::Write => Opcode::Write,
            Operation::Flush | Operation::Unmap { .. } if !self.description.is_extended => {
                return Err(Error::Unsupported("stock Gusli has no flush and no unmap"));
            }
            Operation::Flush => return Ok(Some(plain_submission(slot, Opcode::Flush, Range::default()))),
            Operation::Unmap { offset, bytes } => {
                let range = Range {
                    address: 0,
                    bytes,
                    device_offset: offset,
                };
                return Ok(Some(plain_submission(slot, Opcode::Unmap, range)));
            }
        };
        let segments = request.segments();
        for segment in segments {
            // A stock server takes the client's word for a range.
            if !self.description.is_extended && !self.is_on_device(segment) {
                return Err(Error::BadRange);
            }
            if !self.registry.ensure(&segment.buffer.region, Purpose::Data, socket)? {
                return Ok(None);
            }
        }
        if let [only] = segments {
            return Ok(Some(plain_submission(slot, opcode, range_of(only))));
        }
        let list = self.lists.reserve(segments)?;
        if !self.registry.ensure(&list.region, Purpose::Data, socket)? {
            return Ok(None);
        }
        Ok(Some(Submission {
            range: self.lists.write(slot, segments),
            opcode,
            is_scatter: true,
            token: token_of(slot),
        }))
    }

    /// Whether a segment is some whole blocks of the device.
    fn is_on_device(&self, segment: &Segment) -> bool {
        let block_bytes = u64::from(self.description.block_bytes);
        let bytes = segment.buffer.len() as u64;
        let is_aligned = (bytes | segment.offset) & (block_bytes - 1) == 0;
        let end = segment.offset.checked_add(bytes);
        let is_inside = end.is_some_and(|end| end / block_bytes <= self.description.blocks);
        bytes > 0 && is_aligned && is_inside
    }

    /// Finishes the requests that the server has completed.
    #[inline]
    pub fn reap(&mut self, requests: &mut RequestTable) -> Result<(), Violation> {
        let mut has_unknown_token = false;
        let popped = self.rings.pop_all(|Completion { token, result }| {
            let slot = slot_of(token);
            let Some(bytes) = requests.started_bytes(slot) else {
                has_unknown_token = true;
                return;
            };
            self.in_flight -= 1;
            self.lists.release(slot);
            match result {
                // Requests without data report what they like.
                Ok(count) if count == bytes || bytes == 0 => requests.finish(slot, Ok(())),
                Ok(_) => requests.finish(slot, Err(Error::DeviceFault)),
                // A server that is stopping cancels what it has not begun.
                Err(Failure::Cancelled | Failure::RetryLater) => requests.requeue(slot),
                Err(failure) => requests.finish(slot, Err(failure.into())),
            }
        });
        if popped.is_err() || has_unknown_token {
            return Err(Violation);
        }
        Ok(())
    }
}
