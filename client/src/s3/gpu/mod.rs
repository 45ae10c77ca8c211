//! GPU memory through CUDA's driver, which is loaded when a GPU is first asked for. Untested on hardware.

mod context;
mod memory;
mod peer_access;

pub use context::gpu_names;
pub use memory::{GpuMemory, HostPin};
pub use peer_access::register_gpu_memory;
