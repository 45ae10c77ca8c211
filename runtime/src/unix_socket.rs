//! Listening on a Unix socket's path.

use std::fs::Permissions;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 1024;

#[derive(Debug, thiserror::Error)]
#[error("socket_mode {0:?} is not an octal number up to 777")]
pub struct BadMode(String);

/// Reads a socket's permissions from octal digits, such as `660`.
pub fn parse_mode(text: &str) -> Result<u32, BadMode> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode <= 0o777 => Ok(mode),
        _ => Err(BadMode(text.into())),
    }
}

/// A socket's path without links or dots, so that two spellings of a path are one socket. Only its folder must exist.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    let Some(name) = path.file_name() else {
        return Err(io::Error::other("it is not a file name"));
    };
    let folder = match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    };
    Ok(folder.canonicalize()?.join(name))
}

/// Listens on a path. It takes over a socket that a killed server left behind, and replaces nothing else.
pub fn listen(path: &Path, mode: Option<u32>) -> io::Result<UnixListener> {
    let socket = new_socket()?;
    let address = SocketAddrUnix::new(path)?;
    match net::bind(&socket, &address) {
        Ok(()) => {}
        Err(Errno::ADDRINUSE) => {
            remove_abandoned(path, &address)?;
            net::bind(&socket, &address)?;
        }
        Err(errno) => return Err(errno.into()),
    }
    // Nobody can connect before the socket listens, so nobody gets in under the default mode.
    if let Some(mode) = mode {
        std::fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Removes a socket's path. A failure is only logged.
pub fn remove(path: &Path) {
    if let Err(error) = std::fs::remove_file(path) {
        log::warn!("cannot remove {path:?}: {error}");
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// Removes what has a path, if it is a socket on which nobody listens.
fn remove_abandoned(path: &Path, address: &SocketAddrUnix) -> io::Result<()> {
    if !path.symlink_metadata()?.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket has that name"));
    }
    if net::connect(new_socket()?, address) != Err(Errno::CONNREFUSED) {
        return Err(io::Error::other("something is listening there already"));
    }
    std::fs::remove_file(path)
}
