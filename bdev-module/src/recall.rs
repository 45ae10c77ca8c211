//! Taking a client's memory back from a device that is past its deadline.
//!
//! A client reuses its buffer once a request has failed, and a device that wakes up would then overwrite it. So the
//! device's addresses first get private pages in the client's place, and hardware loses its access.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::rc::Rc;

use futures_channel::oneshot;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, mremap_fixed, munmap};

use crate::buffers::ClientMemory;
use crate::request::Span;

/// A mapping at an address that nobody else knows.
struct Parked {
    start: *mut c_void,
    bytes: usize,
}

impl Parked {
    fn private(bytes: usize) -> io::Result<Self> {
        let (protection, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        );
        // SAFETY: the kernel chooses the address.
        Ok(Self {
            start: unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, protection, flags) }?,
            bytes,
        })
    }

    fn second_view_of(memory: &ClientMemory) -> io::Result<Self> {
        let (start, bytes) = (memory.memory().span(0, 0).cast(), memory.memory().bytes());
        // SAFETY: with an old size of zero, the old mapping stays as it is.
        Ok(Self {
            start: unsafe { mremap(start, 0, bytes, MremapFlags::MAYMOVE) }?,
            bytes,
        })
    }

    /// In one step, so that the addresses are never unmapped.
    fn replace(self, memory: &ClientMemory) -> io::Result<()> {
        assert_eq!(self.bytes, memory.memory().bytes());
        let target = memory.memory().span(0, 0).cast();
        // SAFETY: the target is a client's mapping of this size, to which no reference ever points.
        unsafe { mremap_fixed(self.start, self.bytes, self.bytes, MremapFlags::MAYMOVE, target) }?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours alone.
        let _ = unsafe { munmap(self.start, self.bytes) };
    }
}

/// One buffer that has been taken back. Dropping it leaves the private pages with the device.
struct Recall {
    memory: ClientMemory,
    clients_pages: Parked,
    unregistered: oneshot::Receiver<()>,
}

impl Recall {
    fn begin<'a>(memory: &ClientMemory, in_flight: impl Iterator<Item = &'a Span>) -> io::Result<Self> {
        let clients_pages = Parked::second_view_of(memory)?;
        let stand_in = Parked::private(clients_pages.bytes)?;
        // A write that is carried out late still stores what the client wrote.
        for span in in_flight.filter(|span| Rc::ptr_eq(&span.memory, memory)) {
            let source = memory.memory().span(span.offset, span.bytes);
            // SAFETY: both mappings have the same size, and `span` has checked the range against it.
            unsafe {
                stand_in
                    .start
                    .cast::<u8>()
                    .add(span.offset)
                    .copy_from_nonoverlapping(source, span.bytes)
            };
        }
        stand_in.replace(memory)?;
        Ok(Self {
            memory: memory.clone(),
            clients_pages,
            unregistered: memory.unregister(),
        })
    }
}

/// A session's buffers that have been taken back. It must do no I/O while there are any.
#[derive(Default)]
pub struct Recalls(Vec<Recall>);

impl Recalls {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Call this until it says that the device cannot reach the client's pages of these spans any more.
    pub fn take_back<'a>(&mut self, in_flight: impl Iterator<Item = &'a Span> + Clone) -> io::Result<bool> {
        for Span { memory, .. } in in_flight.clone() {
            if self.0.iter().all(|recall| !Rc::ptr_eq(&recall.memory, memory)) {
                self.0.push(Recall::begin(memory, in_flight.clone())?);
            }
        }
        // The sender is dropped, not used.
        Ok(self.0.iter_mut().all(|recall| recall.unregistered.try_recv().is_err()))
    }

    /// For when the device has let go. A buffer that cannot be put back fails its I/O from then on.
    pub fn put_back(&mut self) {
        for Recall {
            memory, clients_pages, ..
        } in self.0.drain(..)
        {
            if let Err(error) = clients_pages.replace(&memory) {
                log::error!("a Gusli client's buffer could not be mapped again: {error}");
                memory.poison();
            }
        }
    }
}
