//! Which memory a session's server knows. One control message is outstanding at a time.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use gusli_wire::{Message, Registration, Text};

use super::socket::Socket;
use crate::Error;
use crate::buffer::{REGIONS_DROPPED, Region};

const RING_INDEX: u16 = u16::MAX;

struct Known {
    registration: Registration,
    region: Weak<Region>,
}

enum Pending {
    Register(u64, Known),
    Unregister,
}

pub struct Registry {
    block_bytes: u32,
    is_extended: bool,
    /// By the region's id.
    known: HashMap<u64, Known>,
    last_found: u64,
    pending: Option<Pending>,
    refused: Option<u64>,
    drops_seen: u64,
}

impl Registry {
    pub fn new(block_bytes: u32, is_extended: bool) -> Self {
        Self {
            block_bytes,
            is_extended,
            known: HashMap::new(),
            last_found: 0,
            pending: None,
            refused: None,
            drops_seen: 0,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.pending.is_some()
    }

    /// Whether the server has the region. If not, this is a step towards that.
    #[inline]
    pub fn has(&mut self, region: &Arc<Region>, is_data: bool, socket: &Socket) -> Result<bool, Error> {
        if self.last_found == region.id || self.known.contains_key(&region.id) {
            self.last_found = region.id;
            return Ok(true);
        }
        self.register(region, is_data, socket).map(|()| false)
    }

    #[cold]
    fn register(&mut self, region: &Arc<Region>, is_data: bool, socket: &Socket) -> Result<(), Error> {
        // New memory may lie where dropped memory did, so the server must have forgotten that first.
        self.unregister_dropped(socket);
        if self.refused.take() == Some(region.id) {
            return Err(Error::BufferRefused);
        } else if region.name.is_none() && !self.is_extended {
            return Err(Error::Unsupported("a stock server needs memory from Buffer::new, or from its own device"));
        } else if self.pending.is_some() {
            return Ok(());
        }
        let is_free = |index: &u16| self.known.values().all(|known| known.registration.index != *index);
        let blocks = (region.memory.bytes() / self.block_bytes as usize).try_into();
        let registration = Registration {
            name: Text::clipped(region.name.as_deref().unwrap_or("sealed")),
            address: region.address(),
            blocks: blocks.map_err(|_| Error::Unsupported("an allocation has at most 2^32 blocks"))?,
            index: if is_data { (1..RING_INDEX).find(is_free).ok_or(Error::BufferRefused)? } else { RING_INDEX },
            is_data,
        };
        if socket.send(Message::Register(registration), self.is_extended.then(|| region.file.as_fd())) {
            self.pending = Some(Pending::Register(region.id, Known { registration, region: Arc::downgrade(region) }));
        }
        Ok(())
    }

    /// The server keeps the memory alive until it is told.
    pub fn unregister_dropped(&mut self, socket: &Socket) {
        let drops = REGIONS_DROPPED.load(Ordering::Acquire);
        if self.pending.is_some() || drops == self.drops_seen {
            return;
        }
        match self.known.iter().find(|(_, known)| known.region.strong_count() == 0) {
            Some((&id, known)) if socket.send(Message::Unregister(known.registration), None) => {
                self.known.remove(&id);
                self.pending = Some(Pending::Unregister);
            }
            Some(_) => {}
            None => self.drops_seen = drops,
        }
    }

    /// Returns false for a message that answers nothing.
    pub fn take_reply(&mut self, message: Message) -> bool {
        match (self.pending.take(), message) {
            (Some(Pending::Register(id, known)), Message::RegisterReply(reply)) if reply.is_accepted() => {
                self.known.insert(id, known);
                // It may have been dropped meanwhile.
                self.drops_seen = 0;
            }
            (Some(Pending::Register(id, _)), Message::RegisterReply(_)) => self.refused = Some(id),
            (Some(Pending::Unregister), Message::UnregisterReply(_)) => {}
            _ => return false,
        }
        true
    }

    /// A stock server expects this before the close.
    pub fn unregister_all(&self, socket: &Socket) {
        let data = self.known.values().map(|known| known.registration).filter(|registration| registration.is_data);
        data.for_each(|registration| _ = socket.send(Message::Unregister(registration), None));
    }
}
