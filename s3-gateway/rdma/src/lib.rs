//! S3 over RDMA: the tokens of each dialect, safe wrappers of the verbs that both ends need, and the server's
//! transfer engine. `docs/rdma.md` describes the dialects.

mod engine;
mod error;
mod policy;
pub mod receipt;
pub mod shared;
pub mod token;
mod topology;
mod transfer;
pub mod verbs;
mod verbs_transfer;
mod wire;

pub use engine::{DeviceStatus, Engine, Pace, Pairing, Refusal, Shard};
pub use error::Error;
pub use kantele_runtime::to_usize;
pub use policy::DeviceConfig;
pub use transfer::Transfer;

/// Knowing the id of a session or a grant is what allows its use.
fn random_id() -> std::io::Result<u128> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(|cause| std::io::Error::other(cause.to_string()))?;
    Ok(u128::from_ne_bytes(id))
}
