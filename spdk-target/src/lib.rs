//! Kantele as an SPDK application. This is the only crate that knows SPDK, and within it only `spdk` calls it.
//!
//! From the ground up:
//! 1. `process`, `rpc_socket`, `logging` and `exit` deal with the system; `vitals` and `backing_file` watch over bdevs.
//! 2. `spdk` has the safe wrappers.
//! 3. `subsystems` runs the Gusli server, the S3 gateway and the metrics, and `loader` applies a config to them.
//! 4. `app` starts all of that.

mod app;
mod backing_file;
mod config_entry;
mod exit;
mod launch;
mod loader;
mod logging;
mod process;
mod rpc_socket;
mod spdk;
mod subsystems;
mod vitals;

pub use app::run;
pub use config_entry::ConfigEntry;
pub use launch::Launch;
pub use s3_gateway::StateFile;
pub use spdk::{PCI_ALLOWED_FLAG, spdk_version};
