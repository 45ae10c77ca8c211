//! SPDK's handle of an open bdev, and which of them this process has.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kantele_runtime::Remote;
use spdk_sys as sys;

use super::{AppThread, c_text};

thread_local! {
    /// On the application thread: what is open, and how.
    static OPEN: RefCell<Vec<(*mut sys::spdk_bdev_desc, Access)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// For NVMe commands that change no data, whoever has claimed the bdev.
    Commands,
}

struct Events {
    removed: Arc<AtomicBool>,
    on_removed: Cell<Option<Box<dyn FnOnce()>>>,
}

/// Closes itself on the thread that opened it, whichever drops it.
pub struct Descriptor {
    pub raw: NonNull<sys::spdk_bdev_desc>,
    events: *mut Events,
    removed: Arc<AtomicBool>,
    claimed: bool,
    home: Remote,
}

// SAFETY: any SPDK thread may do I/O through a descriptor. `events` is touched only at home.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

unsafe extern "C" fn on_event(kind: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, events: *mut c_void) {
    // SAFETY: this is the box that lives until the close, on the opening thread.
    let events = unsafe { &*events.cast::<Events>() };
    if kind == sys::SPDK_BDEV_EVENT_REMOVE {
        events.removed.store(true, Ordering::Release);
        events.on_removed.take().into_iter().for_each(|notify| notify());
    }
}

impl Descriptor {
    /// Fails with an `errno`.
    pub fn open(_: AppThread, name: &str, access: Access, on_removed: impl FnOnce() + 'static) -> Result<Self, i32> {
        let removed = Arc::<AtomicBool>::default();
        let on_removed = Cell::new(Some(Box::new(on_removed) as _));
        let events = Box::into_raw(Box::new(Events {
            removed: removed.clone(),
            on_removed,
        }));
        let (name, mut raw) = (c_text(name), null_mut());
        // SAFETY: this is the application thread, and `events` lives until the close.
        let result = unsafe {
            if access == Access::Commands {
                sys::kantele_bdev_open_past_claim(name.as_ptr(), Some(on_event), events.cast(), &raw mut raw)
            } else {
                sys::spdk_bdev_open_ext(
                    name.as_ptr(),
                    access == Access::Write,
                    Some(on_event),
                    events.cast(),
                    &raw mut raw,
                )
            }
        };
        let Some(raw) = NonNull::new(raw).filter(|_| result == 0) else {
            // SAFETY: SPDK has not kept it.
            drop(unsafe { Box::from_raw(events) });
            return Err(-result);
        };
        OPEN.with_borrow_mut(|open| open.push((raw.as_ptr(), access)));
        Ok(Self {
            raw,
            events,
            removed,
            claimed: false,
            home: Remote::current(),
        })
    }

    pub fn bdev(&self) -> *mut sys::spdk_bdev {
        // SAFETY: the descriptor is open.
        unsafe { sys::spdk_bdev_desc_get_bdev(self.raw.as_ptr()) }
    }

    /// Makes this the only writer. Returns false if there is another.
    pub fn claim(&mut self, _: AppThread) -> bool {
        // A claim keeps new writers out, but takes no notice of those that are there.
        let is_other_writer = |&(other, access): &(_, Access)| {
            // SAFETY: what is listed is open.
            other != self.raw.as_ptr()
                && access == Access::Write
                && unsafe { sys::spdk_bdev_desc_get_bdev(other) } == self.bdev()
        };
        let has_writer = OPEN.with_borrow(|open| open.iter().any(is_other_writer));
        // SAFETY: the descriptor is open.
        self.claimed = !has_writer && unsafe { sys::kantele_bdev_claim(self.raw.as_ptr()) } == 0;
        self.claimed
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Acquire)
    }

    pub fn any_open(_: AppThread) -> bool {
        OPEN.with_borrow(|open| !open.is_empty())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let (raw, events, claimed) = (
            self.raw.as_ptr().expose_provenance(),
            self.events.expose_provenance(),
            self.claimed,
        );
        self.home.call(move || {
            let raw = std::ptr::with_exposed_provenance_mut(raw);
            OPEN.with_borrow_mut(|open| open.retain(|(other, _)| *other != raw));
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
