//! The buffers that one session has registered, and the way from a client's address to the server's mapping.
//!
//! Invariants:
//! - The buffers are in order of address, and no two overlap or have the same index.
//! - There are at most [`BUFFERS_PER_SESSION_MAX`] of them.
//! - A buffer's mapping is as long as the buffer, so a span that is inside the buffer is inside the mapping.

use gusli_wire::Failure;
use kantele_runtime::to_usize;

use super::mapping::ClientMemory;

pub const BUFFERS_PER_SESSION_MAX: usize = 1024;

/// A buffer as the client announced it.
pub struct ClientBuffer {
    /// The client's number for the buffer.
    pub index: u16,
    /// Where the buffer starts in the client's address space.
    pub address: u64,
    pub bytes: u64,
    /// The server's mapping, or `None` if the buffer was refused. The stock client cannot be told of a refusal, so its
    /// I/O fails instead.
    pub memory: Option<ClientMemory>,
}

impl ClientBuffer {
    fn end(&self) -> u64 {
        self.address.saturating_add(self.bytes)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.address < other.end() && other.address < self.end()
    }
}

/// One session's buffers.
#[derive(Default)]
pub struct ClientBuffers(Vec<ClientBuffer>);

impl ClientBuffers {
    /// How many buffers there are, the refused ones included.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The total size of the buffers that were not refused.
    pub fn mapped_bytes(&self) -> u64 {
        let mapped = self.0.iter().filter(|buffer| buffer.memory.is_some());
        mapped.map(|buffer| buffer.bytes).sum()
    }

    /// Adds a buffer, unless the session is at its limit.
    /// The buffer replaces any other that has its index or overlaps it, since the client must have unmapped that one.
    pub fn insert(&mut self, buffer: ClientBuffer) {
        if let Some(memory) = &buffer.memory {
            assert_eq!(memory.shm().bytes() as u64, buffer.bytes);
        }
        self.0
            .retain(|other| other.index != buffer.index && !other.overlaps(&buffer));
        if self.0.len() == BUFFERS_PER_SESSION_MAX {
            return;
        }
        let place = self.0.partition_point(|other| other.address < buffer.address);
        self.0.insert(place, buffer);
        debug_assert!(self.0.is_sorted_by_key(|buffer| buffer.address));
    }

    /// Forgets the buffer with this index. Its memory stays mapped for as long as any I/O uses it.
    pub fn remove(&mut self, index: u16) {
        self.0.retain(|buffer| buffer.index != index);
    }

    /// Finds the mapping that holds a span of the client's addresses, and the span's offset in that mapping.
    #[inline]
    pub fn resolve(&self, address: u64, bytes: u64) -> Result<(&ClientMemory, usize), Failure> {
        let not_above = self.0.partition_point(|buffer| buffer.address <= address);
        let buffer = self.0[..not_above].last().ok_or(Failure::BadParameters)?;
        let offset = address - buffer.address;
        let is_inside = offset.checked_add(bytes).is_some_and(|end| end <= buffer.bytes);
        if !is_inside {
            return Err(Failure::BadParameters);
        }
        match &buffer.memory {
            Some(memory) if !memory.is_poisoned() => Ok((memory, to_usize(offset))),
            _ => Err(Failure::Permanent),
        }
    }
}
