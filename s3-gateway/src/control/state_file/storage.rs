//! A private file that one process replaces, whole or not at all. These calls block.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const PRIVATE: u32 = 0o600;
/// A target that has just been killed keeps its locks until the kernel has freed its memory.
const EXIT_TIME_MAX: Duration = Duration::from_secs(3);
const LOCK_INTERVAL: Duration = Duration::from_millis(10);

pub struct PrivateFile {
    path: PathBuf,
    /// Two targets with one file would each undo the other's changes. The file itself is replaced, so it cannot be locked.
    _lock: File,
}

impl PrivateFile {
    /// Takes the file for this process. It need not exist yet.
    pub fn claim(path: &Path) -> io::Result<Self> {
        // A link stays a link, and the file that it leads to is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let lock_path = path.with_added_extension("lock");
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(PRIVATE)
            .open(lock_path)?;
        let began = Instant::now();
        while lock.try_lock().is_err() {
            if began.elapsed() > EXIT_TIME_MAX {
                return Err(io::Error::other("another target is using it"));
            }
            std::thread::sleep(LOCK_INTERVAL);
        }
        Ok(Self { path, _lock: lock })
    }

    pub fn replace(&self, contents: &[u8]) -> io::Result<()> {
        let draft_path = self.path.with_added_extension("new");
        // A crash may have left a draft. If it cannot be removed, the next step says so.
        let _ = fs::remove_file(&draft_path);
        let mut draft = File::options()
            .write(true)
            .create_new(true)
            .mode(PRIVATE)
            .open(&draft_path)?;
        draft.write_all(contents)?;
        // Without this flush, a power cut could leave the name on an empty file.
        draft.sync_all()?;
        fs::rename(&draft_path, &self.path)?;
        let folder = self.path.parent().expect("the path is absolute, and names a file");
        File::open(folder)?.sync_all()
    }
}
