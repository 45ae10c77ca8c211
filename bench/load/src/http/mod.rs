//! The HTTP load.

mod connection;
mod measure;
mod pool;
mod requests;
mod signer;
mod traffic;

pub use measure::{HttpArguments, measure};
pub use pool::Pool;
pub use traffic::Traffic;
