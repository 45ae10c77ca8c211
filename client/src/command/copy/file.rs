//! The side of a copy that is on this machine's file system.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// The mode of a new file, before the umask.
const NEW_FILE_MODE: u32 = 0o666;

/// Opens a file or a block device for reading. Other kinds have no size, and opening a FIFO would wait.
pub fn open_source(path: &Path) -> anyhow::Result<File> {
    let unreadable = || format!("cannot read {path:?}");
    let kind = path.metadata().with_context(unreadable)?.file_type();
    ensure!(
        kind.is_file() || kind.is_block_device(),
        "{path:?} is not a file or a block device"
    );
    File::open(path).with_context(unreadable)
}

/// The path that a copy writes to: `path` itself, or if that is a folder the file `name` in it.
pub fn target_path(path: &Path, name: &str) -> PathBuf {
    let ends_with_slash = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    if path.is_dir() || ends_with_slash {
        path.join(name)
    } else {
        path.into()
    }
}

/// Lets `fill` write a file, which appears under its name only when it is whole and on the disk.
///
/// A file that is replaced keeps its permissions. Anything that is not a plain file is written in place.
pub fn create_whole<T>(path: &Path, fill: impl FnOnce(&File) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let unwritable = || format!("cannot write {path:?}");
    // A symbolic link stays, and the file that it leads to is replaced.
    let real_path = path.canonicalize().unwrap_or_else(|_| path.into());
    let permissions = match real_path.metadata() {
        Ok(old) if old.is_file() => old.permissions(),
        Ok(_) => {
            let device = File::options().write(true).open(&real_path);
            return fill(&device.with_context(unwritable)?);
        }
        Err(_) => Permissions::from_mode(NEW_FILE_MODE),
    };
    let folder = match real_path.parent() {
        Some(folder) if folder != "" => folder,
        _ => Path::new("."),
    };
    // Until it has been persisted, the file is deleted when it is dropped.
    let partial = tempfile::Builder::new()
        .prefix(".kantele-")
        .permissions(permissions)
        .tempfile_in(folder)
        .with_context(unwritable)?;
    let result = fill(partial.as_file())?;
    partial.as_file().sync_all().with_context(unwritable)?;
    let renamed = partial.persist(&real_path).map_err(|failure| failure.error);
    renamed.with_context(unwritable)?;
    Ok(result)
}
