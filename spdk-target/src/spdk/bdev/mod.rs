//! SPDK's bdevs as [`kantele_runtime::Device`]s.
//!
//! From the ground up:
//! 1. `descriptor` is SPDK's handle. `describe` asks SPDK for the `facts` about a bdev.
//! 2. `open` decides whether a bdev can serve its purpose, and keeps what I/O needs to know.
//! 3. `channel` does I/O, and records it in `loans`. `reservation` sends NVMe commands through `namespace`.
//! 4. `device` is the handle that the rest of Kantele holds.

mod channel;
pub mod describe;
mod descriptor;
mod device;
mod dma;
mod facts;
mod foreign_memory;
mod loans;
mod namespace;
mod nvme_status;
mod open;
mod ram_contents;
pub mod reservation;

pub use descriptor::RawChannel;
pub use device::Bdev;
pub use facts::Facts;
pub use foreign_memory::ForeignMemory;
pub use open::Purpose;
