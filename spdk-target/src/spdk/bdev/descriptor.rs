//! SPDK's handle of an open bdev, and which such handles this process has.
//!
//! Invariants:
//! - A descriptor is opened and closed on the application thread, whichever thread drops it.
//! - `OPEN` lists a descriptor from its opening until its close, which comes a moment after the drop.
//! - A claimed bdev has no other writer of ours.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kantele_runtime::{IoError, Remote};
use rustix::io::Errno;
use spdk_sys as sys;

use crate::spdk::text;
use crate::spdk::thread::{self, AppThread};

thread_local! {
    /// On the application thread: what is open, and how.
    static OPEN: RefCell<Vec<Listed>> = const { RefCell::new(Vec::new()) };
}

struct Listed {
    raw: NonNull<sys::spdk_bdev_desc>,
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// For NVMe commands that change no data, whoever has claimed the bdev.
    Commands,
}

/// What SPDK's event callback is given.
struct Listener {
    is_removed: Arc<AtomicBool>,
    on_removed: Cell<Option<Box<dyn FnOnce()>>>,
}

unsafe extern "C" fn on_event(kind: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, listener: *mut c_void) {
    if kind != sys::SPDK_BDEV_EVENT_REMOVE {
        return;
    }
    // SAFETY: this is the box that lives until the close, on the opening thread.
    let listener = unsafe { &*listener.cast::<Listener>() };
    listener.is_removed.store(true, Ordering::Release);
    if let Some(on_removed) = listener.on_removed.take() {
        on_removed();
    }
}

/// All that closing a descriptor needs.
#[derive(Clone, Copy)]
struct Handle {
    raw: NonNull<sys::spdk_bdev_desc>,
    listener: *mut Listener,
    is_claimed: bool,
}

// SAFETY: any SPDK thread may do I/O through a descriptor. The listener is touched only on the application thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// This is the application thread, the descriptor has no channel left, and no copy of the handle is used again.
    unsafe fn close(self) {
        OPEN.with_borrow_mut(|open| open.retain(|listed| listed.raw != self.raw));
        // SAFETY: as the caller promises. SPDK sends no event after the close.
        unsafe {
            if self.is_claimed {
                sys::kantele_bdev_release(self.raw.as_ptr());
            }
            sys::spdk_bdev_close(self.raw.as_ptr());
            drop(Box::from_raw(self.listener));
        }
    }
}

/// An open bdev, which any thread may hold and drop.
pub struct Descriptor {
    handle: Handle,
    is_removed: Arc<AtomicBool>,
    /// The main worker, which closes the descriptor.
    home: Remote,
}

impl Descriptor {
    /// Opens a bdev. `on_removed` is called, on this thread, when someone begins to delete the bdev.
    pub fn open(_: AppThread, name: &str, access: Access, on_removed: impl FnOnce() + 'static) -> Result<Self, Errno> {
        let is_removed = Arc::new(AtomicBool::new(false));
        let listener = Box::into_raw(Box::new(Listener {
            is_removed: is_removed.clone(),
            on_removed: Cell::new(Some(Box::new(on_removed))),
        }));
        let name = text::to_c(name);
        let mut raw = null_mut();
        // SAFETY: this is the application thread, and the listener lives until the close.
        let result = unsafe {
            if access == Access::Commands {
                sys::kantele_bdev_open_past_claim(name.as_ptr(), Some(on_event), listener.cast(), &raw mut raw)
            } else {
                let writes = access == Access::Write;
                sys::spdk_bdev_open_ext(name.as_ptr(), writes, Some(on_event), listener.cast(), &raw mut raw)
            }
        };
        if result != 0 {
            // SAFETY: SPDK has not kept the listener.
            drop(unsafe { Box::from_raw(listener) });
            return Err(Errno::from_raw_os_error(result.abs()));
        }
        let raw = NonNull::new(raw).expect("an open that succeeds gives a descriptor");
        OPEN.with_borrow_mut(|open| open.push(Listed { raw, access }));
        let handle = Handle {
            raw,
            listener,
            is_claimed: false,
        };
        Ok(Self {
            handle,
            is_removed,
            home: Remote::current(),
        })
    }

    /// Whether this process has any bdev open, or is about to close one.
    pub fn any_open(_: AppThread) -> bool {
        OPEN.with_borrow(|open| !open.is_empty())
    }

    #[inline]
    pub fn raw(&self) -> *mut sys::spdk_bdev_desc {
        self.handle.raw.as_ptr()
    }

    /// The bdev, which stays registered while the descriptor is open.
    pub fn bdev(&self) -> *mut sys::spdk_bdev {
        // SAFETY: the descriptor is open.
        unsafe { sys::spdk_bdev_desc_get_bdev(self.raw()) }
    }

    /// Whether the bdev is being deleted. The deletion waits for this descriptor's close.
    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Ordering::Acquire)
    }

    /// Makes this descriptor the only writer. Returns false if there is another.
    pub fn claim(&mut self, app: AppThread) -> bool {
        assert!(!self.handle.is_claimed);
        // A claim keeps new writers out, but takes no notice of those that are there.
        if self.has_other_writer(app) {
            return false;
        }
        // SAFETY: the descriptor is open, and this is the application thread.
        let result = unsafe { sys::kantele_bdev_claim(self.raw()) };
        self.handle.is_claimed = result == 0;
        self.handle.is_claimed
    }

    fn has_other_writer(&self, _: AppThread) -> bool {
        let is_other_writer = |listed: &Listed| {
            // SAFETY: what is listed is open.
            let bdev = unsafe { sys::spdk_bdev_desc_get_bdev(listed.raw.as_ptr()) };
            listed.raw != self.handle.raw && listed.access == Access::Write && bdev == self.bdev()
        };
        OPEN.with_borrow(|open| open.iter().any(is_other_writer))
    }

    /// Opens a channel for the calling worker.
    pub fn channel(&self) -> Result<RawChannel, IoError> {
        assert!(thread::is_worker());
        // SAFETY: a worker is an SPDK thread.
        unsafe { self.channel_of_spdk_thread() }
    }

    /// Opens a channel for an SPDK thread that need not be one of ours.
    ///
    /// # Safety
    /// This is an SPDK thread.
    pub unsafe fn channel_of_spdk_thread(&self) -> Result<RawChannel, IoError> {
        // SAFETY: this is an SPDK thread, and the descriptor is open.
        let raw = unsafe { sys::spdk_bdev_get_io_channel(self.raw()) };
        match NonNull::new(raw) {
            Some(raw) => Ok(RawChannel(raw)),
            None => Err(IoError::Refused(libc::ENOMEM)),
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let handle = self.handle;
        // SAFETY: the call runs on the application thread, and whoever has a channel also holds the descriptor.
        self.home.call(move || unsafe { handle.close() });
    }
}

/// One SPDK thread's channel to a bdev. Its holder drops it before the descriptor, and with no I/O in flight.
pub struct RawChannel(NonNull<sys::spdk_io_channel>);

impl RawChannel {
    #[inline]
    pub fn raw(&self) -> *mut sys::spdk_io_channel {
        self.0.as_ptr()
    }
}

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: this is the thread that got the channel, and whoever submits to it holds it until the callback.
        unsafe { sys::spdk_put_io_channel(self.raw()) };
    }
}
