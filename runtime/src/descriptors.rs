//! Keeping some of the process's file descriptors from clients, so that RPC, `/health` and bdevs always find one.
//!
//! The kernel hands out the lowest number that is free. So a high number means that few are left, and nothing is counted.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};

/// The descriptors for management alone, which includes 64 connections of scrapers. As many again are for local clients.
const RESERVE: u64 = 128;

/// Who is at the other end of a connection.
#[derive(Clone, Copy)]
pub enum Peer {
    /// A process on this machine, which a socket's permissions have let in.
    Local,
    Remote,
}

/// Whether a new connection has taken a descriptor that such a peer may not keep.
pub fn is_reserved(socket: impl AsFd, peer: Peer) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // Under a very low limit, clients still get most descriptors.
    let reserve = RESERVE.min(limit / 8);
    let first_reserved = match peer {
        Peer::Local => limit - reserve,
        Peer::Remote => limit - 2 * reserve,
    };
    let number = socket.as_fd().as_raw_fd().cast_unsigned();
    u64::from(number) >= first_reserved
}
