//! A client for Gusli's block devices: those of a server, through shared memory, and local files.
//!
//! A [`Request`] owns its buffers, and comes back in its [`Completion`]. So memory cannot be touched while a device
//! has it:
//!
//! ```compile_fail,E0382
//! # use kantele_gusli::*;
//! # fn misuse(device: &mut Device, buffer: Buffer) {
//! device.submit(Request::read(0, buffer)).unwrap();
//! println!("{}", buffer[0]);
//! # }
//! ```
//!
//! `examples/round_trip.rs` shows blocking, polled and callback I/O.

mod backend;
mod background;
mod buffer;
mod c_interface;
mod config;
mod device;
mod error;
mod local;
mod options;
mod remote;
mod request;
mod throttle;

pub use background::Background;
pub use buffer::Buffer;
pub use config::{Access, DeviceConfig, Location};
pub use device::{Device, DeviceInfo};
pub use error::{Error, Rejected};
pub use options::Options;
pub use request::{Completion, Request, Segment};
