//! The server's engine for S3 payloads that move by RDMA or through shared memory. `docs/rdma.md` describes it.
//!
//! The [`Engine`] has the devices, and each S3 thread has a [`LocalEngine`]. That turns a request's token into a
//! [`WindowDownload`] or a [`WindowUpload`], once it is that client's turn.

mod device;
mod engine;
mod error;
mod local;
mod local_devices;
mod transfer;
mod turns;

pub use device::{DeviceConfig, DeviceStatus, Pairing};
pub use engine::Engine;
pub use error::{Error, Refusal};
pub use kantele_shm_server::{ShmListener, ShmListenerConfig};
pub use local::{Caller, LocalEngine};
pub use transfer::{ChunkSource, WindowDownload, WindowUpload};
