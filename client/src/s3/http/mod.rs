//! Signed requests to one S3 server, and their answers. This layer knows nothing of tokens or of registered memory.

mod client;
mod endpoint;
mod request;
mod response;
mod retry;
mod signer;
mod socket;

pub use client::HttpClient;
pub use endpoint::Addresses;
pub use request::{S3Request, check_bucket};
pub use response::S3Response;
pub use retry::with_retries;
pub use socket::IsGone;
