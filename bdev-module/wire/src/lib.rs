//! Gusli's wire format, as version 0.04 of NVIDIA's library speaks it on 64-bit little-endian Linux.
//! `docs/gusli.md` describes a session.
//!
//! A [`Message`] travels on a socket. A [`Submission`] and its [`Completion`] travel in rings in [`SharedMemory`]:
//! either [`StockRings`], or the lock-free rings of Kantele's extension, between a [`ClientEnd`] and a [`ServerEnd`].
//! A server touches a client's memory as [`GuardedMemory`], for Gusli and for S3 alike.

mod entry;
mod fault_guard;
mod fields;
mod lock_free;
mod message;
mod ring_rules;
mod shm;
mod stock_rings;
mod text;

pub use entry::{Completion, Failure, Opcode, Range, ScatterHeader, Submission};
pub use fault_guard::{GuardedMemory, MAPPINGS_MAX, install_sigbus_handler};
pub use lock_free::{ClientEnd, LOCK_FREE_RING_BYTES, ServerEnd, Words};
pub use message::{DeviceDescription, IP_PORT, MESSAGE_BYTES, Message, Registration};
pub use ring_rules::{Corrupt, IN_FLIGHT_MAX};
pub use shm::SharedMemory;
pub use stock_rings::{LockedRing, STOCK_RING_BYTES, StockRings};
pub use text::Text;
