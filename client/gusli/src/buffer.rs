//! Memory that a server can map.
#![expect(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use gusli_wire::SharedMemory;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::Error;

const FOLDER: &str = "/dev/shm";
/// With a process id and a counter, a name still fits Gusli's 24 bytes.
const NAME_PREFIX: &str = "kgs.";
/// A region is registered in whole blocks, of at most this size.
const BLOCK_BYTES_MAX: usize = 64 << 10;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Counts the regions that have gone, so that connections know when to look for registrations to undo.
pub(crate) static REGIONS_DROPPED: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Region {
    pub id: u64,
    pub memory: SharedMemory,
    pub file: File,
    /// A stock server opens memory by name. Memory that has none is sealed, so that it cannot shrink.
    pub name: Option<String>,
}

/// A live process holds a lock on each of its files.
fn remove_files_of_dead_processes() {
    for entry in std::fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(NAME_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_file());
        // An empty file may be one that is about to be locked.
        if is_ours
            && entry.metadata().is_ok_and(|file| file.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn named_file(bytes: u64) -> std::io::Result<(File, Option<String>)> {
    static SWEEP: Once = Once::new();
    SWEEP.call_once(remove_files_of_dead_processes);
    loop {
        let name = format!("/{NAME_PREFIX}{:x}.{:x}", std::process::id(), next_id());
        let path = format!("{FOLDER}{name}");
        let file = match File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
        {
            // A process in another PID namespace has our number.
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => continue,
            result => result?,
        };
        // Taking the pages now turns a full file system into an error, and not a signal later.
        let filled = file
            .lock_shared()
            .and_then(|()| Ok(rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)?));
        return filled
            .map(|()| (file, Some(name)))
            .inspect_err(|_| drop(std::fs::remove_file(path)));
    }
}

fn sealed_file(bytes: u64) -> std::io::Result<(File, Option<String>)> {
    let file = File::from(rustix::fs::memfd_create(
        "kantele-gusli",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(bytes)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok((file, None))
}

impl Region {
    pub fn new(bytes: usize, named: bool) -> Result<Arc<Self>, Error> {
        let create = || {
            let step = if bytes >= HUGE_PAGE_BYTES {
                HUGE_PAGE_BYTES
            } else {
                BLOCK_BYTES_MAX
            };
            let bytes = bytes
                .max(1)
                .checked_next_multiple_of(step)
                .ok_or(std::io::ErrorKind::OutOfMemory)?;
            let (file, name) = if named {
                named_file(bytes as u64)
            } else {
                sealed_file(bytes as u64)
            }?;
            let memory = SharedMemory::map(file.as_fd(), bytes).inspect_err(|_| unlink(name.as_deref()))?;
            Ok::<_, std::io::Error>(Arc::new(Self {
                id: next_id(),
                memory,
                file,
                name,
            }))
        };
        create().map_err(Error::system(format!("allocate {bytes} bytes of shared memory")))
    }

    pub fn address(&self) -> u64 {
        self.memory.span(0, 0).addr() as u64
    }
}

fn unlink(name: Option<&str>) {
    // If it has gone already, so much the better.
    name.into_iter()
        .for_each(|name| drop(std::fs::remove_file(format!("{FOLDER}{name}"))));
}

impl Drop for Region {
    fn drop(&mut self) {
        unlink(self.name.as_deref());
        REGIONS_DROPPED.fetch_add(1, Ordering::Release);
    }
}

/// Sole owner of some shared memory. It starts out zeroed, and is registered with a server when first used there.
///
/// Allocating is slow, and a server maps a limited number of allocations: make a few large ones, and split them.
pub struct Buffer {
    pub(crate) region: Arc<Region>,
    pub(crate) start: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Memory that works with every device. [`Device::allocate`](crate::Device::allocate) gives the best for one.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        Self::allocate(bytes, true)
    }

    pub(crate) fn allocate(bytes: usize, named: bool) -> Result<Self, Error> {
        Region::new(bytes, named).map(|region| Self {
            start: region.memory.span(0, bytes),
            region,
            len: bytes,
        })
    }

    /// # Safety
    /// The result is not dereferenced while anything else uses those bytes.
    pub(crate) unsafe fn borrow(region: Arc<Region>, offset: usize, len: usize) -> Self {
        Self {
            start: region.memory.span(offset, len),
            region,
            len,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Keeps the first `at` bytes, and returns the rest.
    ///
    /// # Panics
    /// If it is shorter than `at`.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let len = self.len.checked_sub(at).expect("the buffer is shorter than that");
        self.len = at;
        Self {
            region: self.region.clone(),
            start: self.start.wrapping_add(at),
            len,
        }
    }

    /// The last may be shorter.
    ///
    /// # Panics
    /// If `bytes` is zero.
    pub fn into_chunks(mut self, bytes: usize) -> impl Iterator<Item = Self> {
        (0..self.len.div_ceil(bytes)).map(move |_| {
            let rest = self.split_off(bytes.min(self.len));
            std::mem::replace(&mut self, rest)
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the region keeps the bytes mapped, and a device touches them only while a request owns this buffer.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} bytes)", self.len)
    }
}
