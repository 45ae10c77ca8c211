//! Files that the command line names one by one. Unlike those in a folder, they may be links or devices.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustix::fs::{Mode, OFlags};

use super::draft::Draft;

/// Whether a path is a pipe, such as `/dev/stdin` or the shell's `<(COMMAND)`.
pub fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.file_type().is_fifo())
}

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

/// Lets `fill` write a file, which appears under its name only when it is whole and on the disk.
///
/// A file that is replaced keeps its permissions. Anything that is not a plain file is written in place.
pub fn create_whole<T>(path: &Path, fill: impl FnOnce(&File) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let unwritable = || format!("cannot write {path:?}");
    // A symbolic link stays, and the file that it leads to is replaced.
    let real_path = path.canonicalize().unwrap_or_else(|_| path.into());
    if let Ok(old) = real_path.metadata()
        && !old.is_file()
    {
        let device = File::options().write(true).open(&real_path).with_context(unwritable)?;
        let result = fill(&device)?;
        if old.file_type().is_block_device() {
            device.sync_all().with_context(unwritable)?;
        }
        return Ok(result);
    }
    let draft = begin(&real_path).with_context(unwritable)?;
    let result = fill(draft.file())?;
    draft.publish_durably().with_context(unwritable)?;
    Ok(result)
}

fn begin(path: &Path) -> anyhow::Result<Draft> {
    let path = std::path::absolute(path)?;
    let (folder, name) = path.parent().zip(path.file_name()).context("it is no file's name")?;
    if !folder.exists() {
        std::fs::create_dir_all(folder)?;
        // The file is durable only if the folders that lead to it are.
        rustix::fs::syncfs(File::open(folder)?)?;
    }
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok(Draft::begin(Arc::new(folder), name)?)
}
