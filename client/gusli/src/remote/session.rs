//! Moving requests through one connection's rings, once the server has said hello.

use gusli_wire::{DeviceDescription, Failure, IN_FLIGHT_MAX, Message, Opcode, Range, Submission};

use super::lists::{Lists, range_of};
use super::registry::Registry;
use super::rings::ClientRings;
use super::socket::Socket;
use crate::backend::Requests;
use crate::request::Operation;
use crate::{Error, Request};

/// The server has sent what no server should.
pub struct Violation;

pub struct Session {
    pub rings: ClientRings,
    pub registry: Registry,
    lists: Lists,
    description: DeviceDescription,
    has_rings: bool,
    in_flight: u16,
}

impl Session {
    pub fn new(description: DeviceDescription) -> Result<Self, Error> {
        let DeviceDescription {
            block_bytes,
            is_extended,
            ..
        } = description;
        let (rings, registry) = (ClientRings::new(is_extended)?, Registry::new(block_bytes, is_extended));
        Ok(Self {
            rings,
            registry,
            lists: Lists::default(),
            description,
            has_rings: false,
            in_flight: 0,
        })
    }

    pub fn is_ready(&mut self, socket: &Socket) -> Result<bool, Error> {
        self.has_rings = self.has_rings || self.registry.has(&self.rings.region, false, socket)?;
        Ok(self.has_rings)
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.has_rings && self.in_flight < self.description.in_flight_max.clamp(1, IN_FLIGHT_MAX)
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.registry.is_waiting()
    }

    /// Whether a queued request is waiting for neither a completion nor a reply.
    pub fn can_start_more(&self) -> bool {
        self.has_room() && !self.registry.is_waiting()
    }

    pub fn start(&mut self, requests: &mut Requests, socket: &Socket) -> Result<(), Violation> {
        while self.has_room() {
            let Some((slot, request)) = requests.next_queued() else {
                break;
            };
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
        // A socket that is full holds doorbells enough.
        if self.rings.publish().map_err(|_| Violation)? {
            socket.send(Message::Submitted, None);
        }
        Ok(())
    }

    /// `None` until the server has all of the request's memory.
    #[inline]
    fn submission(&mut self, slot: usize, request: &Request, socket: &Socket) -> Result<Option<Submission>, Error> {
        // A stock server aborts on a token of zero.
        let (token, is_extended) = (slot as u64 + 1, self.description.is_extended);
        let plain = |opcode, range| {
            Ok(Some(Submission {
                range,
                opcode,
                is_scatter: false,
                token,
            }))
        };
        let opcode = match request.operation {
            Operation::Read => Opcode::Read,
            Operation::Write => Opcode::Write,
            _ if !is_extended => return Err(Error::Unsupported("stock Gusli has no flush and no unmap")),
            Operation::Flush => return plain(Opcode::Flush, Range::default()),
            Operation::Unmap { offset, bytes } => {
                return plain(
                    Opcode::Unmap,
                    Range {
                        address: 0,
                        bytes,
                        device_offset: offset,
                    },
                );
            }
        };
        for segment in &request.segments {
            // A stock server takes our word for it.
            if !is_extended && !self.is_on_device(range_of(segment)) {
                return Err(Error::BadRange);
            } else if !self.registry.has(&segment.buffer.region, true, socket)? {
                return Ok(None);
            }
        }
        if let [only] = &request.segments[..] {
            return plain(opcode, range_of(only));
        }
        let is_known = self.registry.has(
            &self.lists.reserve(&request.segments, !is_extended)?.region,
            true,
            socket,
        )?;
        Ok(is_known.then(|| Submission {
            range: self.lists.write(slot, &request.segments),
            opcode,
            is_scatter: true,
            token,
        }))
    }

    fn is_on_device(
        &self,
        Range {
            bytes, device_offset, ..
        }: Range,
    ) -> bool {
        let block = u64::from(self.description.block_bytes);
        let is_inside = device_offset
            .checked_add(bytes)
            .is_some_and(|end| end / block <= self.description.blocks);
        bytes > 0 && (bytes | device_offset) & (block - 1) == 0 && is_inside
    }

    #[inline]
    pub fn reap(&mut self, requests: &mut Requests) -> Result<(), Violation> {
        let mut is_sane = true;
        let popped = self.rings.pop_all(|completion| {
            let slot = usize::try_from(completion.token.wrapping_sub(1)).unwrap_or(usize::MAX);
            let Some(bytes) = requests.started_bytes(slot) else {
                return is_sane = false;
            };
            self.in_flight -= 1;
            self.lists.release(slot);
            match completion.result {
                // Requests without data report what they like.
                Ok(count) if count == bytes || bytes == 0 => requests.finish(slot, Ok(())),
                Ok(_) => requests.finish(slot, Err(Error::DeviceFault)),
                // A server that is stopping cancels what it has not begun.
                Err(Failure::Cancelled | Failure::RetryLater) => requests.requeue(slot),
                Err(failure) => requests.finish(slot, Err(failure.into())),
            }
        });
        if popped.is_ok() && is_sane {
            Ok(())
        } else {
            Err(Violation)
        }
    }
}
