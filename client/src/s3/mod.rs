//! An S3 client that moves payloads by RDMA or through shared memory, to and from host and GPU memory.
//!
//! ```no_run
//! use kantele_client::s3::{Client, Config};
//!
//! let client = Client::new(Config::from_environment()?)?;
//! let mut memory = client.allocate(1 << 30)?;
//! memory.as_mut_slice().unwrap().fill(7);
//! client.put("models", "weights", &memory, ..)?;
//! let report = client.get("models", "weights", 0, &mut memory, ..)?;
//! assert_eq!(report.fallback, None);
//! # Ok::<(), kantele_client::s3::Error>(())
//! ```

mod check;
mod client;
mod config;
mod error;
mod gpu;
mod http;
mod memory;
mod part;
mod rdma;
mod route;
mod transfer;

pub use check::DownloadCheck;
pub use client::Client;
pub use config::{Config, Transport};
pub use error::Error;
pub use gpu::gpu_names;
pub use memory::Memory;
pub use transfer::Report;
