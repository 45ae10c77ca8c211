//! Sockets of every kind: listening on them, whole messages over them, and who is at their other end.

mod connection;
mod endpoint;
mod ip_peer;
mod listener;
mod unix_peer;

pub use connection::{Connection, ConnectionEnded};
pub use endpoint::{Accepted, Endpoint};
pub use ip_peer::{IpProtocol, peer_of_ip_socket};
pub use listener::Listener;
pub use unix_peer::peer_of_unix_socket;
