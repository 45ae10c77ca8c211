//! Who is at the other end of a Unix socket.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

#[derive(Clone, Copy)]
pub struct Peer {
    /// Zero for a process in a PID namespace that this one cannot see into, which rustix's type cannot hold.
    pub pid: i32,
    pub uid: u32,
}

pub fn peer_of(socket: &UnixStream) -> io::Result<Peer> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = libc::socklen_t::try_from(size_of_val(&credentials)).expect("it has 12 bytes");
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
    if result == 0 { Ok(Peer { pid: credentials.pid, uid: credentials.uid }) } else { Err(io::Error::last_os_error()) }
}
