//! One RDMA device of the server, and what it keeps between requests. All threads share it.

mod adapter;
mod choice;
mod connections;
mod initiators;
mod paths;
mod policy;
mod port_watch;
mod sessions;
mod topology;
mod workshop;

pub(crate) use adapter::Adapter;
pub use adapter::DeviceStatus;
pub(crate) use connections::resolve_address;
pub use policy::DeviceConfig;
pub use sessions::Pairing;
pub(crate) use sessions::SessionSlot;
pub(crate) use workshop::{Kept, Workshop};
