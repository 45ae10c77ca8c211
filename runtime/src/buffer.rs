//! DMA memory, and a per-thread pool of equal buffers cut from it.
#![expect(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use futures_channel::oneshot;

pub const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("out of memory: could not allocate {} KiB of I/O buffers", .bytes / 1024)]
pub struct OutOfMemory {
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("every I/O buffer is held by a bdev that does not answer; /health and the log name it")]
pub struct Stranded;

/// Owned, initialised, page-aligned memory.
pub struct Region {
    start: NonNull<u8>,
    len: usize,
    free: unsafe fn(NonNull<u8>, usize),
}

impl Region {
    /// # Safety
    /// `start` is page-aligned, points to `len` initialised bytes that nothing else uses, and `free` releases them.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize, free: unsafe fn(NonNull<u8>, usize)) -> Self {
        Self { start, len, free }
    }

    /// Zeroed memory from the ordinary heap.
    pub fn heap(bytes: usize) -> Result<Self, OutOfMemory> {
        unsafe fn free(start: NonNull<u8>, len: usize) {
            // SAFETY: `heap` allocated it with this layout.
            unsafe {
                alloc::dealloc(
                    start.as_ptr(),
                    Layout::from_size_align_unchecked(len.max(1), PAGE_BYTES),
                )
            }
        }
        let layout = Layout::from_size_align(bytes.max(1), PAGE_BYTES).map_err(|_| OutOfMemory { bytes })?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(OutOfMemory { bytes })?;
        Ok(Self {
            start,
            len: bytes,
            free,
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The NUMA node of its first page, where the kernel tells.
    pub fn numa_node(&self) -> Option<u32> {
        /// `MPOL_F_NODE | MPOL_F_ADDR`.
        const NODE_OF_ADDRESS: libc::c_ulong = 3;
        let (mut node, no_mask): (libc::c_int, usize) = (-1, 0);
        // SAFETY: the call writes one `int` to a local, and only looks the address up.
        let result = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                no_mask,
                no_mask,
                self.start.as_ptr(),
                NODE_OF_ADDRESS,
            )
        };
        node.try_into().ok().filter(|_| result == 0)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the constructors pair the memory with the function that frees it.
        unsafe { (self.free)(self.start, self.len) }
    }
}

struct Pool {
    region: Region,
    buffer_bytes: usize,
    /// Offsets, used as a stack so that the buffers in use stay in the processor's cache.
    free: RefCell<Vec<usize>>,
    waiters: RefCell<VecDeque<oneshot::Sender<Buffer>>>,
    /// The buffers that a device has kept past its deadline.
    stranded: Cell<usize>,
}

impl Pool {
    fn is_stranded(&self) -> bool {
        self.stranded.get() == self.region.len / self.buffer_bytes
    }
}

/// Waiters are served in order. To stay free of deadlock, a task waits only when every buffer that it holds will be
/// released without that task's help, and uses [`BufferPool::try_acquire_spare`] for more.
#[derive(Clone)]
pub struct BufferPool(Rc<Pool>);

impl BufferPool {
    pub fn new(region: Region, buffer_bytes: usize) -> Self {
        assert!(buffer_bytes.is_multiple_of(PAGE_BYTES) && region.len >= buffer_bytes);
        let free = (0..region.len / buffer_bytes)
            .rev()
            .map(|index| index * buffer_bytes)
            .collect();
        let (waiters, stranded) = Default::default();
        Self(Rc::new(Pool {
            region,
            buffer_bytes,
            free: RefCell::new(free),
            waiters,
            stranded,
        }))
    }

    pub fn region(&self) -> &Region {
        &self.0.region
    }

    pub fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes
    }

    pub fn available(&self) -> usize {
        self.0.free.borrow().len()
    }

    pub fn try_acquire(&self) -> Option<Buffer> {
        let offset = self.0.free.borrow_mut().pop()?;
        Some(Buffer::new(&self.0, offset))
    }

    /// Whether no buffer can be expected back.
    pub fn is_stranded(&self) -> bool {
        self.0.is_stranded()
    }

    /// Whether the buffers that are left should go to tasks that have none.
    pub fn is_short(&self) -> bool {
        self.available() * self.0.buffer_bytes <= self.0.region.len / 4
    }

    /// For work that can wait, such as reading ahead.
    pub fn try_acquire_spare(&self) -> Option<Buffer> {
        if self.is_short() { None } else { self.try_acquire() }
    }

    pub async fn acquire(&self) -> Result<Buffer, Stranded> {
        if let Some(buffer) = self.try_acquire() {
            return Ok(buffer);
        } else if self.is_stranded() {
            return Err(Stranded);
        }
        let (sender, receiver) = oneshot::channel();
        self.0.waiters.borrow_mut().push_back(sender);
        receiver.await.map_err(|_| Stranded)
    }
}

/// Sole owner of one buffer of a pool. It holds whatever its last user left in it.
pub struct Buffer {
    pool: Rc<Pool>,
    offset: usize,
    is_stranded: Cell<bool>,
}

impl Buffer {
    fn new(pool: &Rc<Pool>, offset: usize) -> Self {
        Self {
            pool: pool.clone(),
            offset,
            is_stranded: Cell::new(false),
        }
    }

    /// Notes that a device has kept this buffer past its deadline. Once that goes for all, nobody waits for one.
    pub fn strand(&self) {
        if !self.is_stranded.replace(true) {
            self.pool.stranded.update(|count| count + 1);
        }
        if self.pool.is_stranded() {
            drop(self.pool.waiters.take());
        }
    }

    /// For DMA. Unlike a pointer taken from the slice, it stays valid when the buffer is moved.
    pub fn start(&self) -> *mut u8 {
        self.pool.region.start.as_ptr().wrapping_add(self.offset)
    }

    pub fn bytes(&self) -> usize {
        self.pool.buffer_bytes
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pool keeps the region alive, and gives each offset to one `Buffer` at a time.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes()) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool
            .stranded
            .update(|count| count - usize::from(self.is_stranded.get()));
        let waiter = {
            let mut waiters = self.pool.waiters.borrow_mut();
            std::iter::from_fn(|| waiters.pop_front()).find(|waiter| !waiter.is_canceled())
        };
        match waiter {
            Some(waiter) => drop(waiter.send(Buffer::new(&self.pool, self.offset))),
            None => self.pool.free.borrow_mut().push(self.offset),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn waiters_are_served_in_order_and_one_that_gave_up_loses_no_buffer() {
        let pool = BufferPool::new(Region::heap(PAGE_BYTES).unwrap(), PAGE_BYTES);
        let held = pool.try_acquire().unwrap();
        let mut waiters: Vec<_> = (0..4).map(|_| Box::pin(pool.acquire())).collect();
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));

        drop(waiters.remove(0));
        drop(held);
        assert!(pool.try_acquire().is_none(), "a newcomer overtook the queue");
        // This one has been handed the buffer, but never collects it.
        drop(waiters.remove(0));
        assert!((&mut waiters[1]).now_or_never().is_none());
        assert!(waiters.into_iter().all(|waiter| waiter.now_or_never().is_some()));
        assert_eq!(pool.available(), 1);
    }
}
