//! DMA memory, and a per-thread pool of equal buffers cut from it.

mod pool;
mod quota;
mod region;
mod slots;

pub use pool::{Buffer, BufferPool};
pub use quota::Stranded;
pub use region::{OutOfMemory, PAGE_BYTES, Region};
