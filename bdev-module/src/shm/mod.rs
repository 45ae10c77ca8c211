//! The memory that clients share with the server. None of it is trusted: a client can rewrite it, or shrink its file,
//! at any moment.

mod buffers;
mod mapper;
mod mapping;
mod parked;
mod proof;
mod refusal;

pub use buffers::{BUFFERS_PER_SESSION_MAX, ClientBuffer, ClientBuffers};
pub use mapper::{Mapper, MemorySource};
pub use mapping::ClientMemory;
pub use parked::ParkedPages;
pub use proof::can_open_without_name;
pub use refusal::MemoryRefused;
