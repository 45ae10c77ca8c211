//! Moving one request's payload between pool buffers and a client's window.

mod download;
mod link;
mod pace;
mod shm;
mod source;
mod upload;
mod verbs;
mod wire;

pub use download::WindowDownload;
pub(crate) use link::{Lease, Link};
pub(crate) use pace::Pacer;
pub(crate) use shm::ShmTransfer;
pub use source::ChunkSource;
pub use upload::WindowUpload;
pub(crate) use verbs::VerbsTransfer;
pub(crate) use wire::{RegisteredPool, Wire};
