//! The file under an aio or uring bdev, which is locked against other users and flushed off the reactor.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use kantele_runtime::{Helper, IoError, spawn};

/// The flushes of one file run one after the other. Those that have queued up meanwhile share the next.
#[derive(Default)]
struct Flushes {
    requested: u64,
    covered: u64,
    /// The kernel reports a lost write once. Whoever else had written must not be told that all is well.
    has_failed: bool,
}

pub struct BackingFile {
    file: Arc<File>,
    pub is_in_memory: bool,
    flushes: Arc<Mutex<Flushes>>,
    helper: Helper,
}

impl BackingFile {
    /// `None` unless the name still leads to a file that this process has open.
    pub fn find(path: &str) -> Option<Self> {
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        let wanted = identity(std::fs::metadata(path).ok()?);
        let mut descriptors = std::fs::read_dir("/proc/self/fd").ok()?.flatten().map(|entry| entry.path());
        let file =
            File::open(descriptors.find(|link| std::fs::metadata(link).map(identity).is_ok_and(|own| own == wanted))?)
                .ok()?;
        // A device node is on a file system in memory, but its data is not.
        let is_in_memory = file.metadata().ok()?.is_file() && kantele_runtime::is_in_memory(&file);
        Some(Self { file: Arc::new(file), is_in_memory, flushes: Arc::default(), helper: Helper::new("flusher").ok()? })
    }

    /// False if someone else holds a lock that conflicts. A file system that has no locks lets everyone in.
    pub fn try_lock(&self, exclusive: bool) -> bool {
        !matches!(
            if exclusive { self.file.try_lock() } else { self.file.try_lock_shared() },
            Err(std::fs::TryLockError::WouldBlock)
        )
    }

    pub fn sync(&self, done: impl FnOnce(Result<(), IoError>) + 'static) {
        if self.is_in_memory {
            return done(Ok(()));
        }
        let (file, flushes) = (self.file.clone(), self.flushes.clone());
        let ticket = {
            let mut flushes = flushes.lock().unwrap();
            flushes.requested += 1;
            flushes.requested
        };
        let synced = self.helper.run(move || {
            let Flushes { requested, covered, mut has_failed } = *flushes.lock().unwrap();
            if ticket > covered && !has_failed {
                has_failed = file
                    .sync_data()
                    .inspect_err(|error| log::error!("flushing a bdev's file failed: {error}"))
                    .is_err();
                let mut flushes = flushes.lock().unwrap();
                (flushes.covered, flushes.has_failed) = (requested, has_failed);
            }
            if has_failed { Err(IoError::Failed) } else { Ok(()) }
        });
        spawn(async move { done(synced.await) }).detach();
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
        // The helper may hold the file for a moment longer.
        let _ = self.file.unlock();
    }
}
