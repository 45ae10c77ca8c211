//! Kantele as an SPDK application. This is the only crate that knows SPDK, and within it only [`spdk`] calls it.

mod app;
mod backing_file;
mod loader;
mod log_output;
mod log_repeats;
mod process;
mod spdk;
mod subsystems;
mod vitals;

pub use app::{Launch, run};
pub use loader::ConfigEntry;
pub use spdk::{PCI_ALLOWED_FLAG, spdk_version};
