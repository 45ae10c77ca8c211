//! What the operator manages: listeners, users, RDMA devices and the open store.

pub mod gateway;
pub mod open_store;
pub mod pinned_object;
