//! Connecting to a server's socket for shared memory, in a way that heeds the call's deadline and cancellation.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use crate::s3::control;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Makes a connection that never blocks.
pub fn connect_unix(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let address = SocketAddrUnix::new(path)?;
    let began = Instant::now();
    loop {
        match connect(&socket, &address) {
            Ok(()) => return Ok(socket.into()),
            // The listener's backlog is full, and nothing signals when it has room again.
            Err(Errno::AGAIN) if began.elapsed() < timeout => {
                control::sleep(RETRY_INTERVAL).map_err(io::Error::other)?
            }
            Err(error) => return Err(error.into()),
        }
    }
}
