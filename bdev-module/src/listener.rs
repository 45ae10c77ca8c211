//! One Unix socket, which any number of exports may share.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kantele_runtime::{Async, Device, Stop, spawn};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::server::Shared;

pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().ok_or_else(|| io::Error::other("it is not a file name"))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok(folder.canonicalize()?.join(name))
}

/// Takes over a socket that a killed server left behind, and nothing else.
fn bind(path: &Path) -> io::Result<UnixListener> {
    match UnixListener::bind(path) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {}
        result => return result,
    }
    if !path.symlink_metadata()?.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket has that name"));
    }
    let probe = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
    match rustix::net::connect(probe, &SocketAddrUnix::new(path)?) {
        Err(rustix::io::Errno::CONNREFUSED) => std::fs::remove_file(path).and_then(|()| UnixListener::bind(path)),
        _ => Err(io::Error::other("another process is listening there")),
    }
}

pub struct Listener {
    path: PathBuf,
    connections: Stop,
}

impl Listener {
    /// Binds `path` as it was given, since its canonical form may be too long for a socket address.
    pub fn start<D: Device>(path: &Path, canonical: &Path, shared: Arc<Shared<D>>) -> io::Result<Self> {
        let socket = Async::new(bind(path)?)?;
        let this = Self { path: canonical.into(), connections: Stop::default() };
        let (token, path) = (this.connections.token(), this.path.clone());
        spawn(async move {
            while let Some((stream, _)) = token.or_stop(socket.accept(UnixListener::accept)).await {
                let (server, path, token) = (shared.clone(), path.clone(), token.clone());
                shared.next_worker().call(move || spawn(crate::session::serve(server, path, stream, token)).detach());
            }
        })
        .detach();
        Ok(this)
    }

    pub async fn stop(self) {
        if let Err(error) = std::fs::remove_file(&self.path) {
            log::warn!("cannot remove {:?}: {error}", self.path);
        }
        self.connections.stop().await;
    }
}
