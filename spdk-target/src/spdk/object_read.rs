//! One read from an object bdev: straight from the store's bdevs where every piece is aligned, and else copied.
//!
//! A read's state lies in its `spdk_bdev_io`, and its memory is ours until it is completed.

use std::ffi::c_void;

use kantele_runtime::{Device, to_usize};
use spdk_sys as sys;

use super::object_bdev::{Channel, Context};

type Read = *mut sys::kantele_read;

/// What is left of a read's memory.
#[derive(Clone, Copy)]
struct Cursor {
    vectors: *const sys::iovec,
    vectors_left: usize,
    /// Of the first vector.
    used: usize,
}

// SAFETY: the memory belongs to the read, and not to a thread.
unsafe impl Send for Cursor {}

impl Cursor {
    /// Takes the next piece, of at most `limit` bytes.
    ///
    /// # Safety
    /// The read has not been completed.
    #[inline]
    unsafe fn take(&mut self, limit: u64) -> Option<(*mut u8, usize)> {
        while self.vectors_left > 0 && limit > 0 {
            // SAFETY: it is one of the read's vectors.
            let vector = unsafe { *self.vectors };
            let bytes = to_usize(limit).min(vector.iov_len - self.used);
            if bytes > 0 {
                self.used += bytes;
                return Some((vector.iov_base.cast::<u8>().wrapping_add(self.used - bytes), bytes));
            }
            *self = Self {
                vectors: self.vectors.wrapping_add(1),
                vectors_left: self.vectors_left - 1,
                used: 0,
            };
        }
        None
    }

    /// # Safety
    /// As for `take`.
    unsafe fn fill(&mut self, mut source: &[u8]) {
        // SAFETY: each piece is memory of the read, and no longer than what is left of the source.
        unsafe {
            while let Some((start, bytes)) = self.take(source.len() as u64) {
                start.copy_from_nonoverlapping(source.as_ptr(), bytes);
                source = &source[bytes..];
            }
        }
    }
}

/// # Safety
/// The read has not been completed, and the results are not used after it has.
#[inline]
unsafe fn parts<'a>(read: Read) -> (&'a Channel, &'a Context, Cursor, std::ops::Range<u64>) {
    // SAFETY: a read keeps its channel open, and a channel its context.
    unsafe {
        let (
            channel,
            &sys::kantele_read {
                vectors,
                vector_count,
                offset,
                bytes,
                ..
            },
        ) = (&*(*read).channel.cast::<Channel>(), &*read);
        let cursor = Cursor {
            vectors,
            vectors_left: vector_count.try_into().unwrap_or(0),
            used: 0,
        };
        let size = (*channel.context).object.bytes();
        (
            channel,
            &*channel.context,
            cursor,
            offset.min(size)..(offset + bytes).min(size),
        )
    }
}

/// # Safety
/// As for `parts`.
#[cold]
unsafe fn zero_past_end(mut cursor: Cursor, mut data_bytes: u64, mut zero_bytes: u64) {
    // SAFETY: each piece is memory of the read.
    unsafe {
        while let Some((_, bytes)) = cursor.take(data_bytes) {
            data_bytes -= bytes as u64;
        }
        while let Some((start, bytes)) = cursor.take(zero_bytes) {
            start.write_bytes(0, bytes);
            zero_bytes -= bytes as u64;
        }
    }
}

pub(super) unsafe extern "C" fn start(read: Read) {
    // SAFETY: the shim has filled in the state, and the count keeps the read from ending before the last line.
    unsafe {
        let (channel, Context { object, verifies, .. }, mut cursor, mut range) = parts(read);
        if range.end - range.start < (*read).bytes {
            zero_past_end(
                cursor,
                range.end - range.start,
                (*read).bytes - (range.end - range.start),
            );
        }
        ((*read).unfinished, (*read).needs_copy) = (1, *verifies || !object.is_in_place());
        while !range.is_empty() && !(*read).needs_copy {
            let place = object.locate(range.start);
            let Some((memory, bytes)) = cursor.take(place.bytes.min(range.end - range.start)) else {
                (*read).failed = true;
                break;
            };
            let (bdev, below, bytes) = (&object.devices[place.device], channel.below[place.device], bytes as u64);
            let is_aligned = (place.offset | bytes) & u64::from(bdev.info().block_bytes - 1) == 0
                && memory.addr() & (bdev.info().memory_alignment - 1) == 0;
            (*read).unfinished += 1;
            // The copy can also wait where SPDK is out of I/O descriptors.
            let descriptor = bdev.0.descriptor.raw.as_ptr();
            if !is_aligned
                || sys::spdk_bdev_read(
                    descriptor,
                    below,
                    memory.cast(),
                    place.offset,
                    bytes,
                    Some(on_piece),
                    read.cast(),
                ) != 0
            {
                ((*read).unfinished, (*read).needs_copy) = ((*read).unfinished - 1, true);
            }
            range.start += bytes;
        }
        finish_one(read);
    }
}

unsafe extern "C" fn on_piece(io: *mut sys::spdk_bdev_io, success: bool, read: *mut c_void) {
    // SAFETY: SPDK calls this once for each piece, on the read's thread, and the piece is counted.
    unsafe {
        sys::spdk_bdev_free_io(io);
        (*read.cast::<sys::kantele_read>()).failed |= !success;
        finish_one(read.cast());
    }
}

/// # Safety
/// The caller gives up one count of a read, on that read's thread.
#[inline]
unsafe fn finish_one(read: Read) {
    // SAFETY: the read ends only with its last count.
    unsafe {
        (*read).unfinished -= 1;
        // The object's space may have been reused while it was being read.
        (*read).needs_copy |= !parts(read).1.object.is_in_place();
        match ((*read).unfinished, (*read).needs_copy && !(*read).failed) {
            (0, true) => copy(read),
            (0, false) => sys::kantele_read_complete(read.cast()),
            _ => {}
        }
    }
}

/// # Safety
/// The read has nothing in flight, and this is its thread.
#[cold]
unsafe fn copy(read: Read) {
    // SAFETY: the read has not been completed.
    let ((_, context, mut cursor, range), home) = unsafe { (parts(read), sys::spdk_get_thread().expose_provenance()) };
    let read = read.expose_provenance();
    // SAFETY: the bytes are delivered before the read is completed.
    let deliver = move |bytes: &[u8]| unsafe { cursor.fill(bytes) };
    context.object.read(range, deliver, move |outcome| {
        let read: Read = std::ptr::with_exposed_provenance_mut(read);
        // SAFETY: nothing else touches the state meanwhile, and its thread cannot end while it has I/O.
        unsafe {
            (*read).failed = outcome
                .inspect_err(|error| log::error!("a read from an object bdev failed: {error}"))
                .is_err();
            sys::kantele_thread_send(
                std::ptr::with_exposed_provenance_mut(home),
                Some(sys::kantele_read_complete),
                read.cast(),
            );
        }
    });
}
