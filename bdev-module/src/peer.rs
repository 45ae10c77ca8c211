//! Who a client is.

use std::fmt;

/// A client's process. Limits that span sessions are kept for each process.
///
/// It is zero for a process in a PID namespace that this one cannot see into, which rustix's type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId(pub i32);

impl ProcessId {
    /// Stands for all the clients whose processes are still being looked for.
    pub const UNKNOWN: Self = Self(-1);
}

impl fmt::Display for ProcessId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The process at the other end of a socket, and its user, as the kernel tells them.
#[derive(Clone, Copy)]
pub struct Peer {
    pub pid: ProcessId,
    pub uid: u32,
}
