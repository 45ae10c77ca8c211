//! Gusli's wire format, as version 0.04 of NVIDIA's library speaks it on 64-bit little-endian Linux.
//! `docs/gusli.md` describes a session.

mod entry;
mod lock_free;
mod message;
mod ring;
mod shared_memory;

pub use entry::{Completion, Failure, Opcode, Range, ScatterHeader, Submission};
pub use lock_free::{ClientEnd, LOCK_FREE_RING_BYTES, ServerEnd, Words};
pub use message::{DeviceDescription, IP_PORT, MESSAGE_BYTES, Message, Registration, Text};
pub use ring::{Corrupt, IN_FLIGHT_MAX, Locked, RING_BYTES, Rings};
pub use shared_memory::SharedMemory;

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..]
        .first_chunk()
        .expect("fields lie inside their structure")
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..offset + value.len()].copy_from_slice(value);
}
