//! Who is at the other end of a Unix socket.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::peer::{Peer, ProcessId};

/// Asks the kernel which process connected a Unix socket.
pub fn peer_of_unix_socket(socket: &OwnedFd) -> io::Result<Peer> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = libc::socklen_t::try_from(size_of_val(&credentials)).expect("credentials have 12 bytes");
    // SAFETY: both pointers are to locals, and `len` is the size of the first.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut credentials).cast(),
            &raw mut len,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Peer {
        pid: ProcessId(credentials.pid),
        uid: credentials.uid,
    })
}
