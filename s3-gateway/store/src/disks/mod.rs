//! I/O to a store's devices, and which devices those are.

mod io;
pub mod members;
mod reader;
pub mod unmap;
mod writer;

pub use io::{Barrier, Devices, Disks};
pub use reader::{Chunk, Reader};
pub use writer::Writer;
