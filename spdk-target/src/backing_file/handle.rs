//! A bdev's file, as a reactor uses it: whatever blocks is a future, and is done by a helper.

use std::fs::{File, TryLockError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{self, LocalBoxFuture};
use kantele_runtime::{Helper, IoError, sleep, spawn};

use super::blocking::{FileUser, OpenFile};
use crate::vitals::Vitals;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The magic numbers of the file systems that one machine at a time has mounted.
const LOCAL_FILE_SYSTEMS: [i128; 8] = [
    0xef53,      // ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0x794c_7630, // overlayfs
    0x0102_1994, // tmpfs
];

/// The result of work that a helper has been given.
pub type Outcome = LocalBoxFuture<'static, Result<(), IoError>>;

pub struct BackingFile {
    open: Arc<OpenFile>,
    user: FileUser,
    /// Whether the file is on a file system in memory, where no flush makes it durable.
    pub is_in_memory: bool,
    /// Whether no other machine can have the file.
    pub is_local: bool,
    flusher: Helper,
    /// Unmapping has a helper of its own, so that commits do not wait for it.
    unmapper: Helper,
}

impl BackingFile {
    /// Finds a bdev's file. It gives `None` unless the path still leads to a file that this process has open.
    pub fn find(path: &str, user: FileUser) -> Option<Self> {
        let open = OpenFile::reopen(path, user)?;
        // A device node is on a file system in memory, but its data is not.
        let is_in_memory = open.is_regular && kantele_runtime::is_in_memory(&open.file);
        let is_local = open.is_regular && is_on_local_file_system(&open.file);
        Some(Self {
            open: Arc::new(open),
            user,
            is_in_memory,
            is_local,
            flusher: Helper::new("flusher").ok()?,
            unmapper: Helper::new("unmapper").ok()?,
        })
    }

    /// Locks the file until this value is dropped. Returns false if someone else holds a lock that conflicts.
    pub fn try_lock(&self) -> bool {
        let outcome = match self.user {
            FileUser::Store { .. } => self.open.file.try_lock(),
            FileUser::Export => self.open.file.try_lock_shared(),
        };
        match outcome {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            // A file system that has no locks lets everyone in.
            Err(TryLockError::Error(_)) => true,
        }
    }

    /// Reports a store's file that has been removed or cut short, also while nobody writes.
    pub fn watch(&self, vitals: &Arc<Vitals>) {
        let watching = watch(Arc::downgrade(&self.open), Arc::downgrade(vitals), self.flusher.clone());
        spawn(watching).detach();
    }

    /// How many flushes of the file have failed.
    pub fn flush_failures(&self) -> u64 {
        self.open.flush_failures()
    }

    /// Flushes the file. It fails if any flush has failed since the caller, before its first write, got `known_failures`.
    pub fn sync(&self, known_failures: u64) -> Outcome {
        if self.is_in_memory {
            return future::ready(self.open.require_presence()).boxed_local();
        }
        let request = self.open.request_flush();
        self.run(&self.flusher, move |open| open.flush(request, known_failures))
    }

    pub fn provision(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(&self.flusher, move |open| open.provision(offset, bytes))
    }

    pub fn unmap(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(&self.unmapper, move |open| open.unmap(offset, bytes))
    }

    /// Gives the likeliest reason for a write's failure. The outcome is always an error.
    pub fn explain_failed_write(&self, offset: u64, bytes: u64) -> Outcome {
        self.run(
            &self.flusher,
            move |open| Err(open.cause_of_failed_write(offset, bytes)),
        )
    }

    fn run(&self, helper: &Helper, call: impl FnOnce(&OpenFile) -> Result<(), IoError> + Send + 'static) -> Outcome {
        let open = self.open.clone();
        helper.run(move || call(&open)).boxed_local()
    }
}

impl Drop for BackingFile {
    fn drop(&mut self) {
        // Closing would unlock the file too, but a helper may hold it for a moment longer.
        let _ = self.open.file.unlock();
    }
}

fn is_on_local_file_system(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|file_system| LOCAL_FILE_SYSTEMS.contains(&file_system.f_type.into()))
}

/// Looks at a file now and then, until its bdev has been closed.
async fn watch(file: Weak<OpenFile>, vitals: Weak<Vitals>, helper: Helper) {
    loop {
        sleep(WATCH_INTERVAL).await;
        let Some(file) = file.upgrade() else { return };
        let presence = helper.run(move || file.require_presence()).await;
        if let Err(cause) = presence
            && let Some(vitals) = vitals.upgrade()
        {
            vitals.note_error("rely on", cause);
        }
    }
}
