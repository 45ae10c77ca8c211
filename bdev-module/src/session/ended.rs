//! Why the server closes a connection.

use gusli_wire::{Corrupt, Text};
use kantele_runtime::IoError;

use crate::data_path::Broken;
use crate::shm::MemoryRefused;
use crate::socket::ConnectionEnded;

/// The reason for a connection's end. It goes to the log, after the client's process.
#[derive(Debug, thiserror::Error)]
pub enum Ended {
    #[error("its session, its export or its socket was stopped")]
    Stopped,
    #[error(transparent)]
    Connection(#[from] ConnectionEnded),
    #[error("this socket has no export {0:?}")]
    NoSuchExport(Text<16>),
    #[error("its cookie for export {0:?} is wrong")]
    WrongCookie(Text<16>),
    #[error("its user, {1}, is not among the allowed_uids of export {0:?}")]
    WrongUser(Text<16>, u32),
    #[error("its ring was refused: {0}")]
    RingRefused(#[from] MemoryRefused),
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
    #[error(transparent)]
    Broken(#[from] Broken),
    #[error(transparent)]
    Device(#[from] IoError),
}

impl Ended {
    /// Whether nothing went wrong, so that there is nothing to log.
    pub fn is_ordinary(&self) -> bool {
        matches!(self, Self::Stopped | Self::Connection(ConnectionEnded::HungUp))
    }
}
