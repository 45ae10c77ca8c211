//! Keeping some of the process's file descriptors from clients, so that RPC, `/health` and bdevs always find one.
//!
//! The kernel hands out the lowest number that is free. So a high number means that few are left, and nothing is counted.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};

/// For management alone, which includes 64 connections of scrapers. As many again are for local clients.
const RESERVE: u64 = 128;

#[derive(Clone, Copy)]
pub enum Peer {
    /// On this machine, and let in by a socket's permissions.
    Local,
    Remote,
}

/// Whether a new connection has taken a descriptor that such a peer may not keep.
pub fn is_reserved(socket: impl AsFd, peer: Peer) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let reserve = RESERVE.min(limit / 8);
    let kept = match peer {
        Peer::Local => reserve,
        Peer::Remote => 2 * reserve,
    };
    u64::from(socket.as_fd().as_raw_fd().cast_unsigned()) >= limit - kept
}
