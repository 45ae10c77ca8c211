//! Which memory a session's server knows.
//!
//! Invariants:
//! - One control message is outstanding at a time, so a reply needs no name.
//! - A region that has been dropped is unregistered before any new one is registered, since the new one may lie at the
//!   same addresses.
//! - An index is held until the server has confirmed that it has forgotten the region.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use gusli_wire::{DeviceDescription, Message, Registration, Text};

use super::index::{BufferIndex, RING_INDEX};
use super::socket::Socket;
use crate::error::Error;
use crate::region::{REGIONS_DROPPED, Region};

/// What a region is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Rings,
    Data,
}

/// A region that the server has been told of.
struct Announced {
    registration: Registration,
    /// Rings have no index.
    _index: Option<BufferIndex>,
    region: Weak<Region>,
}

/// The control message that has not been answered yet.
enum Pending {
    Register { region_id: u64, announced: Announced },
    Unregister { _held_until_confirmed: Announced },
}

pub struct Registry {
    block_bytes: u32,
    is_extended: bool,
    /// The regions that the server has accepted, by their ids.
    known: HashMap<u64, Announced>,
    /// The id of the region that was last found to be known, which spares most requests the hashing. Zero is none.
    last_found: u64,
    pending: Option<Pending>,
    /// The id of the region that the server has just refused.
    refused: Option<u64>,
    /// The value of [`REGIONS_DROPPED`] when no known region had been dropped.
    drops_seen: u64,
}

impl Registry {
    pub fn new(description: &DeviceDescription) -> Self {
        Self {
            block_bytes: description.block_bytes,
            is_extended: description.is_extended,
            known: HashMap::new(),
            last_found: 0,
            pending: None,
            refused: None,
            drops_seen: 0,
        }
    }

    /// Whether a control message waits for its reply.
    pub fn is_waiting(&self) -> bool {
        self.pending.is_some()
    }

    /// Returns whether the server has a region. If it has not, this takes the next step towards that.
    #[inline]
    pub fn ensure(&mut self, region: &Arc<Region>, purpose: Purpose, socket: &Socket) -> Result<bool, Error> {
        if self.last_found == region.id || self.known.contains_key(&region.id) {
            self.last_found = region.id;
            return Ok(true);
        }
        self.register(region, purpose, socket)?;
        Ok(false)
    }

    /// Sends a region's registration, unless another message has to go first or the socket is full.
    #[cold]
    fn register(&mut self, region: &Arc<Region>, purpose: Purpose, socket: &Socket) -> Result<(), Error> {
        self.unregister_dropped(socket);
        if self.refused.take() == Some(region.id) {
            return Err(Error::BufferRefused);
        }
        if region.name().is_none() && !self.is_extended {
            return Err(Error::Unsupported(
                "a stock server needs memory from Buffer::new, or from its own device",
            ));
        }
        if self.is_waiting() {
            return Ok(());
        }
        let announced = self.describe(region, purpose)?;
        let message = Message::Register(announced.registration);
        let is_sent = if self.is_extended {
            socket.send_with_file(message, region.file.as_fd())
        } else {
            socket.send(message)
        };
        if is_sent {
            let region_id = region.id;
            self.pending = Some(Pending::Register { region_id, announced });
        }
        Ok(())
    }

    fn describe(&self, region: &Arc<Region>, purpose: Purpose) -> Result<Announced, Error> {
        let index = match purpose {
            Purpose::Data => Some(BufferIndex::of(region).ok_or(Error::BufferRefused)?),
            Purpose::Rings => None,
        };
        let Ok(blocks) = u32::try_from(region.shm.bytes() / self.block_bytes as usize) else {
            return Err(Error::Unsupported("an allocation has at most 2^32 blocks"));
        };
        let registration = Registration {
            name: Text::clipped(region.name().unwrap_or("sealed")),
            address: region.address(),
            blocks,
            index: index.as_ref().map_or(RING_INDEX, BufferIndex::number),
            is_data: purpose == Purpose::Data,
        };
        Ok(Announced {
            registration,
            _index: index,
            region: Arc::downgrade(region),
        })
    }

    /// Unregisters one region that has been dropped, if there is one. The server keeps its memory alive until then.
    pub fn unregister_dropped(&mut self, socket: &Socket) {
        let drops = REGIONS_DROPPED.load(Ordering::Acquire);
        if self.is_waiting() || drops == self.drops_seen {
            return;
        }
        let dropped = self.known.iter().find(|(_, known)| known.region.strong_count() == 0);
        let Some((&region_id, known)) = dropped else {
            self.drops_seen = drops;
            return;
        };
        let is_sent = socket.send(Message::Unregister(known.registration));
        if is_sent {
            let announced = self.known.remove(&region_id).expect("the region was just found");
            self.pending = Some(Pending::Unregister {
                _held_until_confirmed: announced,
            });
        }
    }

    /// Takes in the server's reply, and fails if it does not answer the message that is outstanding.
    pub fn take_reply(&mut self, message: Message) -> Result<(), Error> {
        match (self.pending.take(), message) {
            (Some(Pending::Register { region_id, announced }), Message::RegisterReply(reply)) => {
                if reply.is_accepted() {
                    self.known.insert(region_id, announced);
                    // The region may have been dropped meanwhile, so the next look must not be skipped.
                    self.drops_seen = 0;
                } else {
                    self.refused = Some(region_id);
                }
                Ok(())
            }
            (Some(Pending::Unregister { .. }), Message::UnregisterReply(_)) => Ok(()),
            _ => Err(Error::Refused),
        }
    }

    /// Unregisters every buffer, without waiting for the replies. A stock server expects this before the close.
    pub fn unregister_all(&self, socket: &Socket) {
        for known in self.known.values() {
            if known.registration.is_data {
                socket.send(Message::Unregister(known.registration));
            }
        }
    }
}
