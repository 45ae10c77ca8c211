//! Payloads that go through a window of the client's memory, which a token in the request's head names.
//!
//! The token says whether the window is reached by RDMA verbs or by shared memory (shm). The `kantele-rdma` engine
//! moves the bytes either way, and this folder is its HTTP side:
//!
//! - `carrier` finds the token, and `offer` reads it.
//! - `upload` and `download` move a payload, and `moved` confirms that. `decline` answers where a window is not used.
//! - `memories` moves the values of a batch, each through several windows, which `splice` joins for the store.
//! - `discovery` tells a client which verbs dialects and which shm socket there are. `pairing` connects queue pairs.

mod carrier;
mod decline;
mod discovery;
mod download;
mod errors;
mod memories;
mod moved;
mod offer;
mod pairing;
mod splice;
mod upload;

pub use carrier::refuse_foreign_token;
pub use decline::{Declined, Failure};
pub use discovery::{describe_transports, is_discovery};
pub use download::{Wanted, send};
pub use memories::Memories;
pub use moved::Moved;
pub use offer::Offer;
pub use pairing::PairingCall;
pub use upload::receive;
