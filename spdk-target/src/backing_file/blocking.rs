//! The calls to the system for a bdev's file. Most of them block, and are for helper threads.
//!
//! Invariants:
//! - Flushes run one after the other, on one helper. Those that have queued up meanwhile share the next `fdatasync`.
//! - A flush succeeds only if an `fdatasync` began after it was requested, and none has failed since its writes began.
//! - A store's file that has been found lost stays lost.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use kantele_runtime::IoError;
use rustix::fs::{FallocateFlags, fallocate, fdatasync, fstatvfs};
use rustix::io::Errno;

use crate::process::discard;

/// SPDK does not tell why a write failed. With less than this left on the host, that is taken to be the reason.
const NEARLY_FULL_BYTES: u64 = 64 << 20;

/// Who writes to the file.
#[derive(Clone, Copy)]
pub enum FileUser {
    /// An export, which shares the file with other exports.
    Export,
    /// A store, which has the file to itself, and needs it to keep this size.
    Store { bytes: u64 },
}

/// What a store's regular file must keep.
struct Presence {
    bytes: u64,
    /// A file that had no name to begin with, such as a memfd, needs none.
    needs_name: bool,
}

/// The number of a request for a flush. The first is 1.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlushNumber(u64);

#[derive(Clone, Copy, Default)]
struct Flushes {
    last_requested: FlushNumber,
    /// The last request that had been made when the last `fdatasync` began.
    last_covered: FlushNumber,
    /// The kernel reports a lost write once. Whoever else had written must not be told that all is well.
    failures: u64,
}

/// Our own opening of the file, which the reactors and the helpers share.
pub struct OpenFile {
    pub file: File,
    /// False for a block device.
    pub is_regular: bool,
    flushes: Mutex<Flushes>,
    required: Option<Presence>,
    is_lost: AtomicBool,
}

impl OpenFile {
    /// Opens the very file that SPDK has open. It gives `None` unless `path` still leads to that file.
    pub fn reopen(path: &str, user: FileUser) -> Option<Self> {
        let link = link_to_open_file(path)?;
        let writable = File::options().read(true).write(true).open(&link);
        let file = writable.or_else(|_| File::open(&link)).ok()?;
        let metadata = file.metadata().ok()?;
        let required = match user {
            FileUser::Store { bytes } if metadata.is_file() => Some(Presence {
                bytes,
                needs_name: metadata.nlink() > 0,
            }),
            _ => None,
        };
        Some(Self {
            file,
            is_regular: metadata.is_file(),
            flushes: Mutex::default(),
            required,
            is_lost: AtomicBool::new(false),
        })
    }

    /// Fails if a store's file has been removed or cut short.
    ///
    /// A loss is remembered, since a later write can give a file that was cut short its size again.
    pub fn require_presence(&self) -> Result<(), IoError> {
        if let Some(required) = &self.required
            && let Ok(found) = self.file.metadata()
        {
            let is_cut_short = found.len() < required.bytes;
            let is_removed = required.needs_name && found.nlink() == 0;
            if is_cut_short || is_removed {
                self.is_lost.store(true, Ordering::Relaxed);
            }
        }
        if self.is_lost.load(Ordering::Relaxed) {
            return Err(IoError::FileLost);
        }
        Ok(())
    }

    /// How many flushes have failed. This does not block.
    pub fn flush_failures(&self) -> u64 {
        self.flushes.lock().unwrap().failures
    }

    /// Notes that a flush is wanted for the writes that have completed by now. This does not block.
    pub fn request_flush(&self) -> FlushNumber {
        let mut flushes = self.flushes.lock().unwrap();
        flushes.last_requested.0 += 1;
        flushes.last_requested
    }

    /// Serves a request for a flush. It fails if more flushes have failed than the caller knew of before its writes.
    pub fn flush(&self, request: FlushNumber, known_failures: u64) -> Result<(), IoError> {
        let before = *self.flushes.lock().unwrap();
        assert!(request <= before.last_requested);
        if before.failures > known_failures {
            return Err(IoError::Failed);
        }
        if request > before.last_covered {
            let synced = fdatasync(&self.file);
            let mut flushes = self.flushes.lock().unwrap();
            assert!(flushes.last_covered == before.last_covered, "flushes run one at a time");
            flushes.last_covered = before.last_requested;
            if let Err(errno) = synced {
                flushes.failures += 1;
                return Err(error_of(errno));
            }
        }
        self.require_presence()
    }

    /// Has the host's file system allocate a range, if it can. A block device has all its space already.
    pub fn provision(&self, offset: u64, bytes: u64) -> Result<(), IoError> {
        if !self.is_regular {
            return Ok(());
        }
        if_supported(fallocate(&self.file, FallocateFlags::KEEP_SIZE, offset, bytes))
    }

    /// Gives a range back to the file system or the drive, if that can be done.
    pub fn unmap(&self, offset: u64, bytes: u64) -> Result<(), IoError> {
        let outcome = if self.is_regular {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.file, hole, offset, bytes)
        } else {
            discard(&self.file, offset, bytes)
        };
        if_supported(outcome)
    }

    /// The likeliest reason why a write to this range has failed.
    pub fn cause_of_failed_write(&self, offset: u64, bytes: u64) -> IoError {
        if !self.is_regular {
            return IoError::Failed;
        }
        // A quota does not show in the free space, but it refuses the range.
        if self.is_host_nearly_full() || self.provision(offset, bytes) == Err(IoError::NoSpace) {
            return IoError::NoSpace;
        }
        IoError::Failed
    }

    fn is_host_nearly_full(&self) -> bool {
        match fstatvfs(&self.file) {
            Ok(host) => host.f_bavail.saturating_mul(host.f_frsize) < NEARLY_FULL_BYTES,
            Err(_) => false,
        }
    }
}

/// The entry in /proc/self/fd by which this process has the file at `path` open, if it has.
fn link_to_open_file(path: &str) -> Option<PathBuf> {
    let wanted = std::fs::metadata(path).ok()?;
    let is_wanted = |found: Metadata| found.dev() == wanted.dev() && found.ino() == wanted.ino();
    let descriptors = std::fs::read_dir("/proc/self/fd").ok()?;
    let mut links = descriptors.flatten().map(|entry| entry.path());
    links.find(|link| std::fs::metadata(link).is_ok_and(is_wanted))
}

fn error_of(errno: Errno) -> IoError {
    match errno {
        Errno::NOSPC | Errno::DQUOT => IoError::NoSpace,
        other => IoError::Refused(other.raw_os_error()),
    }
}

/// Takes a call that the file system or the drive does not have for a success.
fn if_supported(outcome: Result<(), Errno>) -> Result<(), IoError> {
    match outcome {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(error_of(errno)),
    }
}
