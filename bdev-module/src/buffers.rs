//! The memory that clients have registered.

use std::rc::Rc;

use gusli_wire::Failure;
use kantele_runtime::to_usize;

use crate::mapping::Mapping;

pub const BUFFERS_PER_SESSION_MAX: usize = 1024;

/// In an `Rc`, so that an I/O holds it without an atomic operation.
pub type ClientMemory = Rc<Mapping>;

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
            self.0
                .insert(self.0.partition_point(|other| other.address < buffer.address), buffer);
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
        let memory = buffer
            .memory
            .as_ref()
            .filter(|memory| !memory.is_poisoned())
            .ok_or(Failure::Permanent)?;
        Ok((memory, to_usize(offset)))
    }
}
