//! I/O to a store's devices, and which devices those are.

mod barrier;
mod in_flight;
mod io;
pub mod members;
mod reader;
pub mod unmap;

pub use barrier::Barrier;
pub use io::{Devices, Disks, Io};
pub use reader::{Chunk, Reader};
