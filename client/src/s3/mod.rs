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

// The layers, from the ground. Each imports only those before it.
//
// error, limits    what every layer shares
// control          a call's deadline and cancellation
// threads/         the threads that run calls and their parts
// config           the settings
// environment/     reading them as AWS's tools do
// http/            signed requests and their answers
// gpu/             CUDA
// transport/       the choice of a route for payloads, and the link to one server
// memory/          memory, the keys with which a server reaches it, and borrowed spans of it
// transfer/        uploads and downloads, in parts
// batch/           calls about many keys
// listing          listing objects and buckets
// cluster/         which target of a cluster a call goes to, and following a failover
// client           the public calls; `streamed_upload` builds on them

mod batch;
mod client;
mod cluster;
mod config;
mod control;
mod environment;
mod error;
mod gpu;
mod http;
mod limits;
mod listing;
mod memory;
mod streamed_upload;
mod threads;
mod transfer;
mod transport;

pub use batch::{Get, Put};
pub use client::Client;
pub use config::{Config, DownloadCheck, Transport};
pub use control::Cancellation;
pub use environment::Given;
pub use error::Error;
pub use gpu::gpu_names;
pub use listing::{ListedBucket, ListedObject, Listing, Page};
pub use memory::{Memory, Piece, PieceMut, SharedFile};
pub use streamed_upload::StreamedUpload;
pub use threads::{CallQueue, Pending};
pub use transfer::Report;
