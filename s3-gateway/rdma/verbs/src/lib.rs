//! Owning wrappers of rdma-core's objects, for both ends of a transfer. Each object holds on to what it was made from,
//! so they are destroyed in order. rdma-core is loaded when a device is first looked for.
#![expect(unsafe_code)]

mod address_handle;
mod cm_id;
mod dc;
mod device;
mod device_list;
mod dialled;
mod error;
mod listener;
mod memory;
mod queue_pair;
mod route;
mod sys;

pub use address_handle::{AddressHandle, DcAddress};
pub use dc::{DEFAULT_DC_KEY, DcInitiator, DcTarget};
pub use device::Device;
pub use dialled::Dialled;
pub use error::Error;
pub use listener::Listener;
pub use memory::{Access, MemoryRegion};
pub use queue_pair::{Opcode, QueuePair, WorkRequest};
pub use route::{Gid, PortState, Route};
