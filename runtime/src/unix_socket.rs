//! Listening on a Unix socket's path.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 1024;

#[derive(Debug, thiserror::Error)]
#[error("socket_mode {0:?} is not an octal number up to 777")]
pub struct BadMode(String);

pub fn parse_mode(text: &str) -> Result<u32, BadMode> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or_else(|| BadMode(text.into()))
}

/// Without links or dots, so that two spellings of a path are one socket.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    let name = path
        .file_name()
        .ok_or_else(|| io::Error::other("it is not a file name"))?;
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    Ok(folder.canonicalize()?.join(name))
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Takes over a socket that a killed server left behind, and nothing else.
pub fn listen(path: &Path, mode: Option<u32>) -> io::Result<UnixListener> {
    let (socket, address) = (new_socket()?, SocketAddrUnix::new(path)?);
    match net::bind(&socket, &address).map_err(io::Error::from) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            if !path.symlink_metadata()?.file_type().is_socket() {
                return Err(io::Error::other("a file that is not a socket has that name"));
            } else if net::connect(new_socket()?, &address) != Err(rustix::io::Errno::CONNREFUSED) {
                return Err(io::Error::other("something is listening there already"));
            }
            std::fs::remove_file(path)?;
            net::bind(&socket, &address)?;
        }
        result => result?,
    }
    // Nobody can connect before it listens.
    mode.map(|mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode)))
        .transpose()?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

pub fn remove(path: &Path) {
    std::fs::remove_file(path).unwrap_or_else(|error| log::warn!("cannot remove {path:?}: {error}"));
}
