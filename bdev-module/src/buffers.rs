//! The memory that clients have registered.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use gusli_wire::{Failure, Registration, SharedMemory};
use kantele_runtime::to_usize;

use crate::fault_guard::Guarded;
use crate::peer::Peer;
use crate::proof::{FileId, Unproven, open_proven};

pub const BUFFERS_PER_SESSION_MAX: usize = 1024;
/// Mappings cost address space, of which all clients together have about 128 TiB.
pub const BYTES_PER_SESSION_MAX: u64 = 4 << 40;

/// Which process each file has been mapped for, over all sessions.
#[derive(Default)]
pub struct Mappings(Mutex<HashMap<FileId, Vec<User>>>);

type User = (i32, Weak<Guarded>);

impl Mappings {
    /// This blocks. If two processes turn out to share the file, neither's data is safe, and both lose it.
    pub fn map(&self, peer: Peer, registration: &Registration, bytes: u64) -> Result<Arc<Guarded>, Unproven> {
        let (file, id) = open_proven(peer, registration, bytes)?;
        let memory = SharedMemory::map(file.as_fd(), to_usize(bytes)).map_err(Unproven::Map)?;
        let mapping = Arc::new(Guarded::new(memory).ok_or(Unproven::Limit("mappings of all clients"))?);

        let mut files = self.0.lock().unwrap();
        files.retain(|_, users| {
            users.retain(|(_, mapping)| mapping.strong_count() > 0);
            !users.is_empty()
        });
        let users = files.entry(id).or_default();
        if let Some(&(other, _)) = users.iter().find(|(pid, _)| *pid != peer.pid) {
            users.iter().filter_map(|(_, mapping)| mapping.upgrade()).for_each(|mapping| mapping.poison());
            return Err(Unproven::Shared(other));
        }
        users.push((peer.pid, Arc::downgrade(&mapping)));
        Ok(mapping)
    }
}

/// In an `Rc`, so that an I/O holds it without an atomic operation.
pub type ClientMemory = Rc<Arc<Guarded>>;

pub struct ClientBuffer {
    pub index: u16,
    pub address: u64,
    pub bytes: u64,
    /// `None` if the buffer was refused. The stock client cannot be told, so its I/O fails instead.
    pub memory: Option<ClientMemory>,
}

/// One session's buffers, in order of address and without overlaps.
#[derive(Default)]
pub struct Buffers(Vec<ClientBuffer>);

impl Buffers {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &ClientBuffer> {
        self.0.iter()
    }

    /// It replaces any buffer that has its index or overlaps it: the client has unmapped those.
    pub fn insert(&mut self, buffer: ClientBuffer) {
        let end = |buffer: &ClientBuffer| buffer.address.saturating_add(buffer.bytes);
        self.0.retain(|other| {
            other.index != buffer.index && (end(other) <= buffer.address || end(&buffer) <= other.address)
        });
        if self.0.len() < BUFFERS_PER_SESSION_MAX {
            self.0.insert(self.0.partition_point(|other| other.address < buffer.address), buffer);
        }
    }

    pub fn remove(&mut self, index: u16) {
        self.0.retain(|buffer| buffer.index != index);
    }

    /// The memory that holds a span of the client's addresses, and the span's offset in it.
    #[inline]
    pub fn resolve(&self, address: u64, bytes: u64) -> Result<(&ClientMemory, usize), Failure> {
        let buffer = self.0[..self.0.partition_point(|buffer| buffer.address <= address)]
            .last()
            .ok_or(Failure::BadParameters)?;
        let offset = address - buffer.address;
        if offset.checked_add(bytes).is_none_or(|end| end > buffer.bytes) {
            return Err(Failure::BadParameters);
        }
        let memory = buffer.memory.as_ref().filter(|memory| !memory.is_poisoned()).ok_or(Failure::Permanent)?;
        Ok((memory, to_usize(offset)))
    }
}
