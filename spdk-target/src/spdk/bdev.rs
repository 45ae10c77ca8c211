//! An open bdev.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kantele_runtime::{
    Device, DeviceInfo, Durability, IoError, Memory, OutOfMemory, PAGE_BYTES, Reach, Region, Remote,
};
use spdk_sys as sys;

use super::channel::BdevChannel;
use super::facts::Facts;
use super::foreign_memory::ForeignMemory;
use super::{AppThread, c_text};
use crate::backing_file::BackingFile;

thread_local! {
    /// On the application thread: what is open, and for what.
    static OPEN: RefCell<Vec<(*mut sys::spdk_bdev_desc, String, Purpose)>> = const { RefCell::new(Vec::new()) };
}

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
    #[error("bdev {0:?} has metadata between its blocks, which is not supported")]
    Interleaved(String),
    #[error("bdev {0:?} is an object, and cannot be written to")]
    ReadOnly(String),
    #[error("cannot open bdev {0:?}: {1}")]
    Other(String, std::io::Error),
}

/// How a flush is carried out.
pub(super) enum Flush {
    Nothing,
    Bdev,
    /// The aio bdev would block the reactor, and the uring bdev has no flush.
    File(BackingFile),
}

struct Events {
    removed: Arc<AtomicBool>,
    on_removed: Cell<Option<Box<dyn FnOnce()>>>,
}

/// Closes itself on the thread that opened it, whichever drops it.
pub(super) struct Descriptor {
    pub raw: NonNull<sys::spdk_bdev_desc>,
    events: *mut Events,
    claimed: bool,
    home: Remote,
}

// SAFETY: any SPDK thread may do I/O through a descriptor. `events` is touched only at home.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let (raw, events, claimed) =
            (self.raw.as_ptr().expose_provenance(), self.events.expose_provenance(), self.claimed);
        self.home.call(move || {
            let raw = std::ptr::with_exposed_provenance_mut(raw);
            OPEN.with_borrow_mut(|open| open.retain(|(other, ..)| *other != raw));
            // SAFETY: this is the opening thread; channels hold the descriptor, so none is left; and SPDK sends no
            // event after the close.
            unsafe {
                if claimed {
                    sys::kantele_bdev_release(raw);
                }
                sys::spdk_bdev_close(raw);
                drop(Box::from_raw(std::ptr::with_exposed_provenance_mut::<Events>(events)));
            }
        });
    }
}

pub(super) struct Inner {
    pub descriptor: Descriptor,
    pub info: DeviceInfo,
    pub flush: Flush,
    pub has_unmap: bool,
    /// A thread that has this many I/Os in flight starts none on this bdev.
    pub in_flight_max: usize,
    pub foreign_memory: ForeignMemory,
    removed: Arc<AtomicBool>,
}

#[derive(Clone)]
pub struct Bdev(pub(super) Arc<Inner>);

unsafe extern "C" fn on_event(kind: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, events: *mut c_void) {
    // SAFETY: this is the box that lives until the close, on the opening thread.
    let events = unsafe { &*events.cast::<Events>() };
    if kind == sys::SPDK_BDEV_EVENT_REMOVE {
        events.removed.store(true, Ordering::Release);
        events.on_removed.take().into_iter().for_each(|notify| notify());
    }
}

impl Bdev {
    /// When the bdev is deleted, `on_removed` is called, and the deletion waits until every handle has been dropped.
    pub fn open(
        app: AppThread,
        name: &str,
        purpose: Purpose,
        on_removed: impl FnOnce() + 'static,
    ) -> Result<Self, OpenError> {
        let removed = Arc::<AtomicBool>::default();
        let events = Box::into_raw(Box::new(Events {
            removed: removed.clone(),
            on_removed: Cell::new(Some(Box::new(on_removed))),
        }));
        let mut raw = null_mut();
        // SAFETY: this is an SPDK thread, and `events` lives until the close.
        let result = unsafe {
            sys::spdk_bdev_open_ext(
                c_text(name).as_ptr(),
                purpose != Purpose::Read,
                Some(on_event),
                events.cast(),
                &raw mut raw,
            )
        };
        let Some(raw) = NonNull::new(raw).filter(|_| result == 0) else {
            // SAFETY: SPDK has not kept it.
            drop(unsafe { Box::from_raw(events) });
            return Err(match -result {
                libc::ENODEV | libc::EINVAL => OpenError::Missing(name.into()),
                libc::EPERM => OpenError::InUse(name.into()),
                number => OpenError::Other(name.into(), std::io::Error::from_raw_os_error(number)),
            });
        };
        let mut descriptor = Descriptor { raw, events, claimed: false, home: Remote::current() };
        let facts = Facts::of(&descriptor);
        // A claim keeps new writers out, but takes no notice of those that are there.
        let has_writer = OPEN.with_borrow(|open| {
            open.iter().any(|(_, other, purpose)| *other == facts.name && *purpose != Purpose::Read)
        });
        OPEN.with_borrow_mut(|open| open.push((raw.as_ptr(), facts.name.clone(), purpose)));
        // SAFETY: the descriptor is open.
        descriptor.claimed =
            purpose == Purpose::Own && !has_writer && unsafe { sys::kantele_bdev_claim(raw.as_ptr()) } == 0;
        if purpose == Purpose::Own && !descriptor.claimed {
            return Err(OpenError::InUse(facts.name));
        } else if facts.is_object() && purpose != Purpose::Read {
            return Err(OpenError::ReadOnly(facts.name));
        } else if facts.is_interleaved {
            return Err(OpenError::Interleaved(facts.name));
        }

        let file = facts.file.as_deref().filter(|_| purpose != Purpose::Read).and_then(BackingFile::find);
        if file.as_ref().is_some_and(|file| !file.try_lock(purpose == Purpose::Own)) {
            return Err(OpenError::FileInUse(facts.name));
        }
        let durability = facts.durability(file.as_ref());
        let flush = match file {
            Some(file) => Flush::File(file),
            None if facts.has_flush && durability != Durability::Volatile && purpose != Purpose::Read => Flush::Bdev,
            None => Flush::Nothing,
        };
        let foreign_memory = facts.foreign_memory();
        // A read from an object needs further descriptors, and would wait for ever if such reads had them all.
        // SAFETY: it only reads an option.
        let share = unsafe { sys::kantele_bdev_io_pool_size() } as usize / 4 / app.cores().len();
        let in_flight_max = if facts.is_object() { share.max(1) } else { usize::MAX };
        let info = DeviceInfo {
            takes_any_memory: foreign_memory == ForeignMemory::Any,
            name: facts.name,
            block_bytes: facts.block_bytes,
            blocks: facts.blocks,
            memory_alignment: facts.alignment,
            durability,
        };
        Ok(Self(Arc::new(Inner {
            descriptor,
            info,
            flush,
            has_unmap: facts.has_unmap,
            in_flight_max,
            foreign_memory,
            removed,
        })))
    }

    pub fn exists(_: AppThread, name: &str) -> bool {
        // SAFETY: this is the application thread, and the result is not dereferenced.
        !unsafe { sys::spdk_bdev_get_by_name(c_text(name).as_ptr()) }.is_null()
    }

    pub fn any_open(_: AppThread) -> bool {
        OPEN.with_borrow(|open| !open.is_empty())
    }

    pub fn is_object(&self) -> bool {
        Facts::of(&self.0.descriptor).is_object()
    }

    pub fn is_removed(&self) -> bool {
        self.0.removed.load(Ordering::Acquire)
    }
}

impl Device for Bdev {
    type Channel = BdevChannel;

    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn channel(&self) -> Result<BdevChannel, IoError> {
        if self.is_removed() { Err(IoError::Gone) } else { BdevChannel::new(self.clone()) }
    }

    unsafe fn reach(&self, memory: Memory, cannot_shrink: bool) -> Reach {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.foreign_memory.reach(memory, cannot_shrink) }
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
