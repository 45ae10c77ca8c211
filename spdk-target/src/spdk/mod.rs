//! Safe wrappers of SPDK. What belongs to one SPDK thread is `!Send`, and there is one such thread of ours on each reactor.
//!
//! From the ground up: `text`, `json` and `thread`; then `bdev`; then `worker`, `examine` and `object_bdev`.

mod bdev;
pub mod examine;
pub mod framework;
mod json;
pub mod logger;
pub mod object_bdev;
pub mod rpc;
mod text;
mod thread;
mod version;
mod worker;

pub use bdev::{Bdev, Purpose};
pub use object_bdev::ObjectBdev;
pub use thread::AppThread;
pub use version::{IS_FALLBACK, PCI_ALLOWED_FLAG, spdk_version};
