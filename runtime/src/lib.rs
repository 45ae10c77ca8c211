//! What the Gusli server, the store and the gateway need from their host: block devices, DMA buffers and an executor.
//!
//! Nothing here knows SPDK. The target implements [`Device`] on bdevs and turns an [`Executor`] from an SPDK poller;
//! tests and other programs bring their own devices and call [`Executor::block_on`].

mod buffer;
pub mod descriptors;
mod device;
mod device_io;
mod executor;
mod helper;
mod latency;
mod per_thread;
mod ram_disk;
mod readiness;
mod stop;
mod timer;
pub mod unix_socket;

pub use buffer::{Buffer, BufferPool, OutOfMemory, PAGE_BYTES, Region, Stranded};
pub use device::{
    Channel, Command, Device, DeviceInfo, Durability, Fencing, IoError, Memory, Operation, Reach, Reserve,
};
pub use device_io::{DeviceIo, Guard, Piece};
pub use executor::{Executor, Poller, PollerGuard, Remote, Task, busy_time, register_poller, spawn, yield_now};
pub use helper::{Helper, reserve_helper_cpus};
pub use latency::Latencies;
pub use per_thread::PerThread;
pub use ram_disk::RamDisk;
pub use readiness::{Async, Direction};
pub use stop::{Stop, StopToken};
pub use timer::{Sleep, TimedOut, sleep, sleep_until, timeout};

const _: () = assert!(usize::BITS == 64, "Kantele needs a 64-bit processor");

/// Lossless, since only 64-bit processors are supported.
#[expect(clippy::cast_possible_truncation)]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Whether a file is in ordinary pages of memory: on tmpfs, or a memfd without huge pages.
pub fn is_in_memory(file: impl std::os::fd::AsFd) -> bool {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    rustix::fs::fstatfs(file).is_ok_and(|system| u64::try_from(system.f_type) == Ok(TMPFS_MAGIC))
}
