//! The memory of Python objects, from the object to the pieces that the client takes.

mod buffer;
mod dlpack;
mod extent;
mod lease;
mod places;
mod pools;
mod storage;

pub use buffer::{Buffer, private_buffer};
pub use lease::{Access, NeedsExport, has_buffer};
pub use places::{Holdings, Placer, Places};
pub use pools::Pools;
pub use storage::Storage;
