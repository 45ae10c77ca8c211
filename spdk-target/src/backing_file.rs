//! The file under an aio or uring bdev. It is locked against other users, and whatever blocks is done off the reactor.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{self, LocalBoxFuture};
use kantele_runtime::{Helper, IoError, sleep, spawn};
use rustix::fs::{FallocateFlags, fallocate, fstatfs, fstatvfs};
use rustix::io::Errno;

use crate::process::discard;
use crate::vitals::Vitals;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// SPDK does not tell why a write failed. With less than this left on the host, that is taken to be the reason.
const NEARLY_FULL_BYTES: u64 = 64 << 20;
/// ext4, XFS, Btrfs, F2FS, ZFS, bcachefs, overlayfs and tmpfs: one machine at a time has them mounted.
const LOCAL_FILE_SYSTEMS: [i128; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    0x794c_7630,
    0x0102_1994,
];

pub type Outcome = LocalBoxFuture<'static, Result<(), IoError>>;

/// The flushes of one file run one after the other. Those that have queued up meanwhile share the next.
#[derive(Clone, Copy, Default)]
struct Flushes {
    requested: u64,
    covered: u64,
    /// The kernel reports a lost write once. Whoever else had written must not be told that all is well.
    failures: u64,
}

/// What the helpers work on.
struct Open {
    file: File,
    is_regular: bool,
    flushes: Mutex<Flushes>,
    /// For a store's file: the size that it must keep, and whether it must keep a name.
    expected: Option<(u64, bool)>,
    is_lost: AtomicBool,
}

fn error_of(errno: Errno) -> IoError {
    match errno {
        Errno::NOSPC | Errno::DQUOT => IoError::NoSpace,
        other => IoError::Refused(other.raw_os_error()),
    }
}

/// Provisioning and unmapping are done where the file system or the drive can.
fn if_supported(outcome: Result<(), Errno>) -> Result<(), IoError> {
    match outcome {
        Err(Errno::OPNOTSUPP) => Ok(()),
        other => other.map_err(error_of),
    }
}

impl Open {
    /// A loss is remembered, since a later write can give a file that was cut short its size again.
    fn require_presence(&self) -> Result<(), IoError> {
        if let Some((bytes, has_name)) = self.expected
            && self
                .file
                .metadata()
                .is_ok_and(|found| found.len() < bytes || (has_name && found.nlink() == 0))
        {
            self.is_lost.store(true, Ordering::Relaxed);
        }
        if self.is_lost.load(Ordering::Relaxed) {
            Err(IoError::FileLost)
        } else {
            Ok(())
        }
    }

    fn sync(&self, ticket: u64, known_failures: u64) -> Result<(), IoError> {
        let Flushes {
            requested,
            covered,
            failures,
        } = *self.flushes.lock().unwrap();
        if failures > known_failures {
            return Err(IoError::Failed);
        } else if ticket > covered {
            let synced = rustix::fs::fdatasync(&self.file);
            let failures = failures + u64::from(synced.is_err());
            let mut flushes = self.flushes.lock().unwrap();
            (flushes.covered, flushes.failures) = (requested, failures);
            synced.map_err(error_of)?;
        }
        self.require_presence()
    }

    fn provision(&self, offset: u64, bytes: u64) -> Result<(), IoError> {
        if_supported(fallocate(&self.file, FallocateFlags::KEEP_SIZE, offset, bytes))
    }

    fn is_host_full(&self, offset: u64, bytes: u64) -> bool {
        fstatvfs(&self.file).is_ok_and(|host| host.f_bavail.saturating_mul(host.f_frsize) < NEARLY_FULL_BYTES)
            || self.provision(offset, bytes) == Err(IoError::NoSpace)
    }
}

pub struct BackingFile {
    open: Arc<Open>,
    pub is_in_memory: bool,
    /// Whether no other machine can have it.
    pub is_local: bool,
    flusher: Helper,
    /// Its own, so that commits do not wait for it.
    unmapper: Helper,
}

impl BackingFile {
    /// `None` unless the name still leads to a file that this process has open. A store gives the size that it needs.
    pub fn find(path: &str, store_bytes: Option<u64>) -> Option<Self> {
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        let wanted = identity(std::fs::metadata(path).ok()?);
        let mut descriptors = std::fs::read_dir("/proc/self/fd")
            .ok()?
            .flatten()
            .map(|entry| entry.path());
        let link = descriptors.find(|link| std::fs::metadata(link).map(identity).is_ok_and(|own| own == wanted))?;
        let file = File::options()
            .read(true)
            .write(true)
            .open(&link)
            .or_else(|_| File::open(&link))
            .ok()?;
        let found = file.metadata().ok()?;
        // A device node is on a file system in memory, but its data is not.
        let is_regular = found.is_file();
        let is_in_memory = is_regular && kantele_runtime::is_in_memory(&file);
        let is_local = is_regular && LOCAL_FILE_SYSTEMS.contains(&fstatfs(&file).ok()?.f_type.into());
        let expected = store_bytes
            .filter(|_| is_regular)
            .map(|bytes| (bytes, found.nlink() > 0));
        let open = Arc::new(Open {
            file,
            is_regular,
            flushes: Mutex::default(),
            expected,
            is_lost: false.into(),
        });
        let (flusher, unmapper) = (Helper::new("flusher").ok()?, Helper::new("unmapper").ok()?);
        Some(Self {
            open,
            is_in_memory,
            is_local,
            flusher,
            unmapper,
        })
    }

    /// False if someone else holds a lock that conflicts. A file system that has no locks lets everyone in.
    pub fn try_lock(&self, exclusive: bool) -> bool {
        let file = &self.open.file;
        !matches!(
            if exclusive {
                file.try_lock()
            } else {
                file.try_lock_shared()
            },
            Err(std::fs::TryLockError::WouldBlock)
        )
    }

    /// Reports a store's file that has been removed or cut short, also while nobody writes.
    pub fn watch(&self, vitals: &Arc<Vitals>) {
        let (open, vitals, helper) = (Arc::downgrade(&self.open), Arc::downgrade(vitals), self.flusher.clone());
        let look = async move || {
            sleep(WATCH_INTERVAL).await;
            let open = open.upgrade()?;
            if let Err(cause) = helper.run(move || open.require_presence()).await {
                vitals.upgrade()?.note_error("rely on", cause);
            }
            Some(())
        };
        spawn(async move { while look().await.is_some() {} }).detach();
    }

    fn run(&self, helper: &Helper, call: impl FnOnce(&Open) -> Result<(), IoError> + Send + 'static) -> Outcome {
        let open = self.open.clone();
        helper.run(move || call(&open)).boxed_local()
    }

    pub fn flush_failures(&self) -> u64 {
        self.open.flushes.lock().unwrap().failures
    }

    /// Fails if any flush has failed since the caller, before its first write, asked for `flush_failures`.
    pub fn sync(&self, known_failures: u64) -> Outcome {
        if self.is_in_memory {
            return future::ready(self.open.require_presence()).boxed_local();
        }
        let mut flushes = self.open.flushes.lock().unwrap();
        flushes.requested += 1;
        let ticket = flushes.requested;
        self.run(&self.flusher, move |open| open.sync(ticket, known_failures))
    }

    pub fn provision(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(&self.flusher, move |open| {
            if open.is_regular {
                open.provision(offset, bytes)
            } else {
                Ok(())
            }
        })
    }

    pub fn unmap(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(&self.unmapper, move |Open { file, is_regular, .. }| {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if_supported(if *is_regular {
                fallocate(file, hole, offset, bytes)
            } else {
                discard(file, offset, bytes)
            })
        })
    }

    /// Gives the likeliest reason for a write's failure, as an error.
    pub fn explain_failed_write(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(&self.flusher, move |open| {
            Err(if open.is_regular && open.is_host_full(offset, bytes) {
                IoError::NoSpace
            } else {
                IoError::Failed
            })
        })
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
        // A helper may hold the file for a moment longer.
        let _ = self.open.file.unlock();
    }
}
