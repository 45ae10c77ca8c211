//! An open bdev.

use std::collections::BTreeSet;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};

use kantele_runtime::{
    Device, DeviceInfo, Durability, Fencing, IoError, Memory, OutOfMemory, PAGE_BYTES, Reach, Region, Reserve,
};
use spdk_sys as sys;

use super::channel::BdevChannel;
use super::descriptor::{Access, Descriptor};
use super::facts::Facts;
use super::foreign_memory::ForeignMemory;
use super::{AppThread, c_text, reservation};
use crate::backing_file::BackingFile;
use crate::vitals::Vitals;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Read,
    Write,
    /// Writing, as the only writer.
    Own,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("bdev {0:?} does not exist")]
    Missing(String),
    #[error("bdev {0:?} is in use: a store, a writable export or another bdev has it")]
    InUse(String),
    #[error("the file of bdev {0:?} is in use by a store or a writable export, in this process or another")]
    FileInUse(String),
    #[error("bdev {0:?} does not answer")]
    Stalled(String),
    #[error("bdev {0:?} has metadata with its blocks, which is not supported; format it without")]
    Metadata(String),
    #[error("bdev {0:?} is zoned, which is not supported")]
    Zoned(String),
    #[error("bdev {0:?} takes writes only in units of {1} blocks, as raid5f does, which is not supported")]
    WriteUnit(String, u32),
    #[error("raid1 {0:?} was assembled over a bdev that takes no flushes, and passes none on; restart the target")]
    LostFlush(String),
    #[error("bdev {0:?} is an object, and cannot be written to")]
    ReadOnly(String),
    #[error("cannot open bdev {0:?}: {1}")]
    Other(String, std::io::Error),
}

pub(super) struct Inner {
    pub descriptor: Descriptor,
    pub info: DeviceInfo,
    /// Where a mirror's leg has the device's first byte. Zero for all others.
    pub start: u64,
    /// It flushes and unmaps in the bdev's place: the aio bdev would block the reactor, and the uring bdev does neither.
    pub file: Option<BackingFile>,
    pub has_flush: bool,
    pub flush_range: Range<u64>,
    pub has_unmap: bool,
    /// A thread that has this many I/Os in flight starts none on this bdev.
    pub in_flight_max: usize,
    pub foreign_memory: ForeignMemory,
    pub vitals: Arc<Vitals>,
    /// The NVMe namespaces under it that have turned out to have no reservations.
    pub unfenced: Mutex<BTreeSet<String>>,
    is_shared: bool,
    forgetful_mirror: Option<String>,
}

#[derive(Clone)]
pub struct Bdev(pub(super) Arc<Inner>);

fn require_support(facts: &Facts, purpose: Purpose) -> Result<(), OpenError> {
    let name = facts.name.clone();
    match purpose {
        _ if facts.has_metadata => Err(OpenError::Metadata(name)),
        Purpose::Read => Ok(()),
        _ if facts.is_object() => Err(OpenError::ReadOnly(name)),
        _ if let Some(mirror) = facts.mirror_without_flush() => Err(OpenError::LostFlush(mirror.into())),
        _ if facts.is_zoned => Err(OpenError::Zoned(name)),
        _ if facts.write_unit_blocks > 1 => Err(OpenError::WriteUnit(name, facts.write_unit_blocks)),
        _ => Ok(()),
    }
}

impl Inner {
    fn open(
        app: AppThread,
        name: &str,
        purpose: Purpose,
        on_removed: impl FnOnce() + 'static,
    ) -> Result<Self, OpenError> {
        if Vitals::of(name).is_stalled() {
            return Err(OpenError::Stalled(name.into()));
        }
        let access = if purpose == Purpose::Read {
            Access::Read
        } else {
            Access::Write
        };
        let mut descriptor = Descriptor::open(app, name, access, on_removed).map_err(|errno| match errno {
            libc::ENODEV | libc::EINVAL => OpenError::Missing(name.into()),
            libc::EPERM => OpenError::InUse(name.into()),
            errno => OpenError::Other(name.into(), std::io::Error::from_raw_os_error(errno)),
        })?;
        let facts = Facts::of(app, &descriptor);
        let is_own = purpose == Purpose::Own;
        if is_own && !descriptor.claim(app) {
            return Err(OpenError::InUse(facts.name));
        }
        require_support(&facts, purpose)?;

        let store_bytes = is_own.then(|| facts.blocks * u64::from(facts.block_bytes));
        let file = facts
            .file()
            .filter(|_| purpose != Purpose::Read)
            .and_then(|path| BackingFile::find(path, store_bytes));
        if file.as_ref().is_some_and(|file| !file.try_lock(is_own)) {
            return Err(OpenError::FileInUse(facts.name));
        }
        let vitals = Vitals::of(&facts.name);
        file.iter().filter(|_| is_own).for_each(|file| file.watch(&vitals));
        let durability = facts.durability(file.as_ref());
        let foreign_memory = facts.foreign_memory();
        // A read from an object needs further descriptors, and would wait for ever if such reads had them all.
        // SAFETY: it only reads an option.
        let share = unsafe { sys::kantele_bdev_io_pool_size() } as usize / 4 / app.cores().len();
        Ok(Self {
            descriptor,
            start: 0,
            has_flush: facts.has_flush && durability != Durability::Volatile && purpose != Purpose::Read,
            flush_range: facts.flush_range(),
            has_unmap: facts.has_unmap,
            in_flight_max: if facts.is_object() { share.max(1) } else { usize::MAX },
            foreign_memory,
            vitals,
            unfenced: Mutex::default(),
            is_shared: !(facts.is_memory() || file.as_ref().is_some_and(|file| file.is_local)),
            forgetful_mirror: facts.forgetful_mirror().map(String::from),
            file,
            info: DeviceInfo {
                takes_any_memory: foreign_memory == ForeignMemory::Any,
                name: facts.name,
                block_bytes: facts.block_bytes,
                blocks: facts.blocks,
                memory_alignment: facts.alignment,
                durability,
            },
        })
    }
}

fn opening_thread() -> AppThread {
    AppThread::of_main_worker().expect("only the thread that opened a device asks for this")
}

impl Bdev {
    /// When the bdev is deleted, `on_removed` is called, and the deletion waits until every handle has been dropped.
    pub fn open(
        app: AppThread,
        name: &str,
        purpose: Purpose,
        on_removed: impl FnOnce() + 'static,
    ) -> Result<Self, OpenError> {
        Inner::open(app, name, purpose, on_removed).map(Arc::new).map(Self)
    }

    pub fn exists(_: AppThread, name: &str) -> bool {
        // SAFETY: this is the application thread, and the result is not dereferenced.
        !unsafe { sys::spdk_bdev_get_by_name(c_text(name).as_ptr()) }.is_null()
    }

    pub fn any_open(app: AppThread) -> bool {
        Descriptor::any_open(app)
    }

    /// As they are now: a mirror's legs come and go.
    pub(super) fn facts(&self, app: AppThread) -> Facts {
        Facts::of(app, &self.0.descriptor)
    }

    pub fn is_object(&self, app: AppThread) -> bool {
        self.facts(app).is_object()
    }

    /// Whether a thread's first channel has to connect to another machine.
    pub fn is_over_fabrics(&self, app: AppThread) -> bool {
        self.facts(app).layers().any(Facts::is_over_fabrics)
    }

    pub fn is_removed(&self) -> bool {
        self.0.descriptor.is_removed()
    }
}

impl Device for Bdev {
    type Channel = BdevChannel;

    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn channel(&self) -> Result<BdevChannel, IoError> {
        if self.is_removed() {
            Err(IoError::Gone)
        } else {
            BdevChannel::new(self.clone())
        }
    }

    unsafe fn reach(&self, memory: Memory, cannot_shrink: bool) -> Reach {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.foreign_memory.reach(memory, cannot_shrink) }
    }

    fn is_shared(&self) -> bool {
        self.0.is_shared
    }

    async fn reserve(&self, step: Reserve, key: u64) -> Result<Fencing, IoError> {
        reservation::take_step(opening_thread(), self, step, key).await
    }

    fn legs(&self) -> Result<Vec<Self>, IoError> {
        let app = opening_thread();
        let open = |(name, start): (&str, u64)| {
            let mut leg = Inner::open(app, name, Purpose::Read, || {}).map_err(|error| match error {
                OpenError::Stalled(_) => IoError::TimedOut,
                _ => IoError::Gone,
            })?;
            leg.start = start;
            leg.info.blocks = self.info().bytes() / u64::from(leg.info.block_bytes);
            Ok(Self(Arc::new(leg)))
        };
        self.facts(app).legs().into_iter().map(open).collect()
    }

    fn forgetful_mirror(&self) -> Option<&str> {
        self.0.forgetful_mirror.as_deref()
    }

    fn is_stalled(&self) -> bool {
        self.0.vitals.is_stalled()
    }

    fn degraded_mirror(&self) -> Option<String> {
        self.facts(opening_thread()).degraded_mirror().map(String::from)
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        unsafe fn free(start: NonNull<u8>, _: usize) {
            // SAFETY: it came from `spdk_zmalloc`.
            unsafe { sys::spdk_free(start.as_ptr().cast()) }
        }
        assert!(super::worker::is_worker());
        // SAFETY: SPDK's environment is up, since a worker runs. -1 takes memory from any NUMA node.
        let start = unsafe { sys::spdk_zmalloc(bytes, PAGE_BYTES, null_mut(), -1, sys::SPDK_MALLOC_DMA) };
        // SAFETY: it is zeroed, aligned as asked, and ours alone.
        NonNull::new(start.cast())
            .map(|start| unsafe { Region::from_raw(start, bytes, free) })
            .ok_or(OutOfMemory { bytes })
    }
}
