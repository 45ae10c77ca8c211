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

// The parts, from the top. Each uses only those below it.
//
// - `c_interface`: the functions of the C header.
// - `background`: a thread that drives a device.
// - `device`: submitting, waiting and cancelling, whatever the kind of device.
// - `remote`, `local` and `dummy`: the kinds of `backend`, which carry requests out.
// - `request_table` and `throttle`: the requests that are outstanding.
// - The rest: the values that callers pass in and get back.
mod backend;
mod background;
mod buffer;
mod c_interface;
mod config;
mod device;
mod dummy;
mod error;
mod info;
mod local;
mod options;
mod region;
mod remote;
mod request;
mod request_table;
mod throttle;
mod wakeup;

pub use background::Background;
pub use buffer::Buffer;
pub use config::{Access, DeviceConfig, Location};
pub use device::Device;
pub use error::Error;
pub use info::DeviceInfo;
pub use options::Options;
pub use request::{Completion, Rejected, Request, Segment};
