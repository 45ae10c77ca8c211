//! S3 over RDMA: the tokens of each dialect, safe wrappers of the verbs that both ends need, and the server's
//! transfer engine. `docs/rdma.md` describes the dialects.

mod engine;
mod error;
mod policy;
pub mod token;
mod transfer;
pub mod verbs;

pub use engine::{Engine, Pairing, Refusal, Shard};
pub use error::Error;
pub use policy::DeviceConfig;
pub use transfer::Transfer;
