//! Which memory a session's server knows. One control message is outstanding at a time.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use gusli_wire::{Message, Registration, Text};

use super::socket::Socket;
use crate::Error;
use crate::buffer::{REGIONS_DROPPED, Region};

const RING_INDEX: u16 = u16::MAX;

/// A stock server knows memory by its index alone, over all of its devices. So an index belongs to one region of the
/// process for as long as any server may have it.
struct Index(u16);

/// With the region that has each, and the number of its holders.
static INDICES: Mutex<BTreeMap<u16, (u64, usize)>> = Mutex::new(BTreeMap::new());

impl Index {
    fn of(region: &Region) -> Option<Self> {
        let mut indices = INDICES.lock().unwrap();
        let own = indices
            .iter()
            .find(|(_, (id, _))| *id == region.id)
            .map(|(&index, _)| index);
        let index = own.or_else(|| (1..RING_INDEX).find(|index| !indices.contains_key(index)))?;
        indices.entry(index).or_insert((region.id, 0)).1 += 1;
        Some(Self(index))
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        let mut indices = INDICES.lock().unwrap();
        if let Some((id, holders @ 2..)) = indices.remove(&self.0) {
            indices.insert(self.0, (id, holders - 1));
        }
    }
}

struct Known {
    registration: Registration,
    _index: Option<Index>,
    region: Weak<Region>,
}

enum Pending {
    Register(u64, Known),
    Unregister { _until_confirmed: Option<Known> },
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
            return Err(Error::Unsupported(
                "a stock server needs memory from Buffer::new, or from its own device",
            ));
        } else if self.pending.is_some() {
            return Ok(());
        }
        let index = is_data
            .then(|| Index::of(region).ok_or(Error::BufferRefused))
            .transpose()?;
        let blocks = (region.memory.bytes() / self.block_bytes as usize).try_into();
        let registration = Registration {
            name: Text::clipped(region.name.as_deref().unwrap_or("sealed")),
            address: region.address(),
            blocks: blocks.map_err(|_| Error::Unsupported("an allocation has at most 2^32 blocks"))?,
            index: index.as_ref().map_or(RING_INDEX, |index| index.0),
            is_data,
        };
        if socket.send(
            Message::Register(registration),
            self.is_extended.then(|| region.file.as_fd()),
        ) {
            let known = Known {
                registration,
                _index: index,
                region: Arc::downgrade(region),
            };
            self.pending = Some(Pending::Register(region.id, known));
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
                self.pending = Some(Pending::Unregister {
                    _until_confirmed: self.known.remove(&id),
                });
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
            (Some(Pending::Unregister { .. }), Message::UnregisterReply(_)) => {}
            _ => return false,
        }
        true
    }

    /// A stock server expects this before the close.
    pub fn unregister_all(&self, socket: &Socket) {
        let data = self
            .known
            .values()
            .map(|known| known.registration)
            .filter(|registration| registration.is_data);
        data.for_each(|registration| _ = socket.send(Message::Unregister(registration), None));
    }
}
