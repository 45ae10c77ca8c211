//! How a client's payloads reach its server: what the server offers, the route that is chosen from that, and the
//! client's end of each RDMA dialect.

mod discovery;
mod link;
mod rdma;
mod route;
mod shim;
mod unix_socket;

pub use discovery::discover;
pub use link::{KeySpace, ServerLink};
pub use route::{PayloadRoute, UNREACHABLE_SOCKET};
pub use shim::ShimPairing;
pub use unix_socket::connect_unix;
