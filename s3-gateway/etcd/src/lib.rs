//! Calls to etcd from any executor. The `etcd-client` crate needs tokio, which runs on a helper thread, and so off the
//! reactors. This crate knows nothing of what Kantele keeps in etcd.

mod calls;
mod error;
mod follow;
mod members;
mod numbers;

pub use calls::{Condition, Etcd, Write};
pub use error::Error;
pub use follow::{Entry, Follower, Update};
pub use members::{Access, Identity};
pub use numbers::{LeaseId, Revision};
