//! One allocation of memory that a server can map.
//!
//! Invariants:
//! - A region's id is never used again in this process, and is not zero.
//! - A region's size is a multiple of every block size, since it is registered in whole blocks.
//! - A live process holds a lock on each of its named files. So a named file without a lock can be removed.

use std::fs::{DirEntry, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use gusli_wire::SharedMemory;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::error::Error;

const FOLDER: &str = "/dev/shm";
/// With a process id and a counter after this, a name still fits Gusli's 24 bytes.
const NAME_PREFIX: &str = "kgs.";
/// The largest block size that a server's device may have.
pub const BLOCK_BYTES_MAX: u32 = 64 << 10;
const HUGE_PAGE_BYTES: usize = 2 << 20;

const _: () = assert!(HUGE_PAGE_BYTES.is_multiple_of(BLOCK_BYTES_MAX as usize));

/// Counts the regions that have gone, so that connections know when to look for registrations to undo.
pub static REGIONS_DROPPED: AtomicU64 = AtomicU64::new(0);

/// The kind of file behind a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// A file in `/dev/shm`, which a stock server can open by its name.
    Named,
    /// A file with no name, which is passed to the server. It is sealed, so that it cannot shrink.
    Sealed,
}

/// The name of a file in `/dev/shm`, with its leading slash. Dropping it removes the file.
struct OwnedName(String);

impl Drop for OwnedName {
    fn drop(&mut self) {
        // If the file has gone already, so much the better.
        let _ = std::fs::remove_file(format!("{FOLDER}{}", self.0));
    }
}

pub struct Region {
    pub id: u64,
    /// This comes before the file, so that the name is removed while the file is still locked.
    name: Option<OwnedName>,
    pub shm: SharedMemory,
    pub file: File,
}

impl Region {
    /// Allocates at least `bytes` of zeroed memory.
    pub fn new(bytes: usize, backing: Backing) -> Result<Arc<Self>, Error> {
        let failed = Error::system(format!("allocate {bytes} bytes of shared memory"));
        Self::create(bytes, backing).map(Arc::new).map_err(failed)
    }

    fn create(bytes: usize, backing: Backing) -> io::Result<Self> {
        let bytes = rounded_up(bytes).ok_or(io::ErrorKind::OutOfMemory)?;
        let (file, name) = match backing {
            Backing::Named => {
                let (file, name) = named_file(bytes as u64)?;
                (file, Some(name))
            }
            Backing::Sealed => (sealed_file(bytes as u64)?, None),
        };
        Ok(Self {
            id: next_id(),
            name,
            shm: SharedMemory::map(file.as_fd(), bytes)?,
            file,
        })
    }

    /// The name by which a stock server opens the memory. Sealed memory has none.
    pub fn name(&self) -> Option<&str> {
        self.name.as_ref().map(|name| name.0.as_str())
    }

    /// Where the region starts in this process.
    pub fn address(&self) -> u64 {
        self.shm.start().addr() as u64
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        REGIONS_DROPPED.fetch_add(1, Ordering::Release);
    }
}

/// The size of a region that holds `bytes`. A large region is whole huge pages, which a device may need to map it.
fn rounded_up(bytes: usize) -> Option<usize> {
    let step = if bytes >= HUGE_PAGE_BYTES {
        HUGE_PAGE_BYTES
    } else {
        BLOCK_BYTES_MAX as usize
    };
    bytes.max(1).checked_next_multiple_of(step)
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn sealed_file(bytes: u64) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("kantele-gusli", flags)?);
    file.set_len(bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn named_file(bytes: u64) -> io::Result<(File, OwnedName)> {
    static SWEEP: Once = Once::new();
    SWEEP.call_once(remove_files_of_dead_processes);
    let (file, name) = create_with_unused_name()?;
    file.lock_shared()?;
    // Taking the pages now turns a full file system into an error, and not into a signal later.
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
    Ok((file, name))
}

fn create_with_unused_name() -> io::Result<(File, OwnedName)> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    loop {
        let name = format!("/{NAME_PREFIX}{:x}.{:x}", std::process::id(), next_id());
        match options.open(format!("{FOLDER}{name}")) {
            Ok(file) => return Ok((file, OwnedName(name))),
            // A process in another PID namespace has our number.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
}

fn remove_files_of_dead_processes() {
    let Ok(entries) = std::fs::read_dir(FOLDER) else {
        return;
    };
    for entry in entries.flatten().filter(is_left_by_dead_process) {
        // The file may be another user's, or another process may have been quicker.
        let _ = std::fs::remove_file(entry.path());
    }
}

fn is_left_by_dead_process(entry: &DirEntry) -> bool {
    if !entry.file_name().to_string_lossy().starts_with(NAME_PREFIX) {
        return false;
    }
    // An empty file may be one that is about to be locked.
    let is_filled = entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
    is_filled && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
}
