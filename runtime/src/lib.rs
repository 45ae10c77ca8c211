//! What the Gusli server, the store and the gateway need from their host: block devices, DMA buffers and an executor.
//!
//! Nothing here knows SPDK. The target implements [`Device`] on bdevs and turns an [`Executor`] from an SPDK poller;
//! tests and other programs bring their own devices and call [`Executor::block_on`].

mod buffer;
pub mod descriptors;
mod device;
mod device_io;
mod executor;
mod foreign_span;
mod helper;
#[cfg(feature = "hyper")]
mod hyper_adapter;
mod latency;
mod per_thread;
mod platform;
mod ram_disk;
mod read_only_file;
mod readiness;
mod stop;
pub mod tcp_listener;
mod timer;
pub mod unix_socket;

pub use buffer::{Buffer, BufferPool, OutOfMemory, PAGE_BYTES, Region, Stranded};
pub use device::{
    Channel, Command, Device, DeviceInfo, Durability, Fencing, IoError, Memory, Operation, Reach, Reserve,
};
pub use device_io::{DeviceIo, Guard, Piece};
pub use executor::{
    Direction, Executor, Poller, PollerGuard, Remote, Task, busy_time, register_poller, spawn, spawn_ahead, yield_now,
};
pub use foreign_span::{ForeignSpan, Lender};
pub use helper::{Helper, reserve_helper_cpus};
#[cfg(feature = "hyper")]
pub use hyper_adapter::{HyperStream, HyperTimer};
pub use latency::Latencies;
pub use per_thread::PerThread;
pub use platform::{is_in_memory, since_boot, to_usize};
pub use ram_disk::RamDisk;
pub use read_only_file::ReadOnlyFile;
pub use readiness::Async;
pub use stop::{Stop, StopToken};
pub use timer::{Sleep, TimedOut, sleep, sleep_until, timeout};
