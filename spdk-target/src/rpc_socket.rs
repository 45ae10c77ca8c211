//! The paths on which SPDK's RPC server listens.
//!
//! The config is applied over a *private* socket. The public socket appears only afterwards, so whoever waits for the
//! public one finds a whole target.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, bail};
use rustix::net::sockopt::socket_peercred;

/// The most that a socket address holds.
const PATH_BYTES_MAX: usize = 107;

/// Holds the private socket, until it is dropped.
static PRIVATE_FOLDER: Mutex<Option<tempfile::TempDir>> = Mutex::new(None);

/// Makes a folder that only this user can enter, and returns a path for a socket in it.
pub fn make_private() -> anyhow::Result<PathBuf> {
    let folder = tempfile::Builder::new()
        .prefix("kantele-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("cannot make a temporary folder")?;
    let socket = folder.path().join("rpc");
    *PRIVATE_FOLDER.lock().unwrap() = Some(folder);
    require_usable(&socket)?;
    Ok(socket)
}

/// Removes the private socket with its folder, if there is one.
pub fn remove_private() {
    *PRIVATE_FOLDER.lock().unwrap() = None;
}

/// Fails unless SPDK can listen on a path, and does no harm by it.
///
/// SPDK 20.07 would run on without its RPC server, and any version deletes whatever has the socket's name.
pub fn require_usable(socket: &Path) -> anyhow::Result<()> {
    if socket.as_os_str().len() > PATH_BYTES_MAX {
        bail!("the path of the RPC socket {socket:?} is longer than {PATH_BYTES_MAX} bytes");
    }
    if let Ok(existing) = socket.symlink_metadata()
        && !existing.file_type().is_socket()
    {
        bail!("the RPC socket {socket:?} would replace a file that is not a socket");
    }
    require_unlocked(socket)
}

/// SPDK locks a file beside the socket for as long as it listens.
fn require_unlocked(socket: &Path) -> anyhow::Result<()> {
    let lock_path = socket.with_added_extension("lock");
    let existed = lock_path.exists();
    let lock = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(&lock_path)
        .with_context(|| format!("cannot use the RPC socket {socket:?}; choose another with -r"))?;
    if lock.try_lock().is_err() {
        bail!("the RPC socket {socket:?} is in use by another target; choose another with -r");
    }
    if !existed {
        std::fs::remove_file(lock_path)?;
    }
    Ok(())
}

/// Whether this very process listens on a socket.
pub fn is_ours(socket: &Path) -> bool {
    let Ok(stream) = UnixStream::connect(socket) else {
        return false;
    };
    socket_peercred(stream).is_ok_and(|listener| listener.pid == rustix::process::getpid())
}
