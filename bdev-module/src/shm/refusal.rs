//! Why the server does not map what a client has announced.

use std::io;

use crate::peer::ProcessId;

/// The reason for refusing a client's ring or buffer. It goes to the log, after the name of the memory.
#[derive(Debug, thiserror::Error)]
pub enum MemoryRefused {
    #[error("its name is not that of a shared memory object")]
    BadName,
    #[error(
        "the client's memory map cannot be read ({0}); the target needs the client's user or privilege, and its PID namespace"
    )]
    MapsUnreadable(io::Error),
    #[error("the client does not map it for writing where it says")]
    NotMapped,
    #[error("another process has taken over its name, and the target lacks the privilege to open it without")]
    NameTaken,
    #[error("it belongs to another user than the client's")]
    OtherOwner,
    #[error("it has {actual} bytes, and the client announced {announced}")]
    Short { actual: u64, announced: u64 },
    #[error("it is not a file in ordinary pages of memory")]
    NotMemory,
    #[error("process {0} maps it too")]
    MappedByOther(ProcessId),
    #[error("it cannot be mapped: {0}")]
    Map(io::Error),
    #[error("the limit on {0} has been reached")]
    Limit(&'static str),
}
