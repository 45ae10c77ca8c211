//! One read from an object bdev: straight from the store's bdevs where every piece is aligned, and else copied.
//!
//! A read's state lies in its `spdk_bdev_io`, so that a direct read allocates nothing.
//!
//! Invariants:
//! - A read's memory and its channel are ours until the read is completed, which happens once, on the read's own thread.
//! - `unfinished` counts the pieces in flight, and one more while `start` is running.
//! - A copy begins only when no piece is in flight, and overwrites whatever the pieces have read.
//! - A direct read counts only if the object was still in place when each piece completed.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use kantele_runtime::Device;
use spdk_sys as sys;

use super::cursor::{Cursor, Span};
use super::state::ChannelState;
use crate::spdk::bdev::{Bdev, RawChannel};

/// A read that has not been completed. The unsafe functions of this file all require that, and the read's own thread.
type Read = *mut sys::kantele_read;

/// # Safety
/// The result is not used after the read has been completed.
#[inline]
unsafe fn channel_of<'a>(read: Read) -> &'a ChannelState {
    // SAFETY: a read keeps its channel open.
    unsafe { &*(*read).channel.cast::<ChannelState>() }
}

/// The bytes of the object that a read asks for. The bdev is longer than the object, and reads as zeros there.
#[inline]
fn range_in_object(read: &sys::kantele_read, object_bytes: u64) -> Range<u64> {
    let start = read.offset.min(object_bytes);
    let end = (read.offset + read.bytes).min(object_bytes);
    start..end
}

/// The shim calls this with each new read.
pub unsafe extern "C" fn start(read: Read) {
    // SAFETY: the shim has filled in the state, and the extra count keeps the read from ending before the last line.
    unsafe {
        let bdev = channel_of(read).bdev();
        let range = range_in_object(&*read, bdev.object.bytes());
        let data_bytes = range.end - range.start;
        if data_bytes < (*read).bytes {
            zero_past_end(read, data_bytes);
        }

        (*read).unfinished = 1;
        (*read).needs_copy = bdev.verifies || !bdev.object.is_in_place();
        start_pieces(read, range);
        finish_one(read);
    }
}

/// # Safety
/// The read has not been completed.
#[cold]
unsafe fn zero_past_end(read: Read, data_bytes: u64) {
    // SAFETY: as the caller promises.
    unsafe {
        let mut cursor = Cursor::at_start_of(&*read);
        cursor.skip(data_bytes);
        cursor.fill_with_zeros((*read).bytes - data_bytes);
    }
}

/// Reads the range in pieces that are contiguous both in memory and on a device, until one of them needs a copy.
///
/// # Safety
/// The caller holds a count of the read.
#[inline]
unsafe fn start_pieces(read: Read, mut range: Range<u64>) {
    // SAFETY: the caller's count keeps the read from being completed.
    unsafe {
        let channel = channel_of(read);
        let object = &channel.bdev().object;
        let mut cursor = Cursor::at_start_of(&*read);
        while !range.is_empty() && !(*read).needs_copy {
            let place = object.locate(range.start);
            let Some(span) = cursor.take(place.bytes.min(range.end - range.start)) else {
                (*read).failed = true;
                return;
            };
            let device = &object.devices[place.device];
            let below = &channel.below[place.device];
            // The copy takes any alignment, and can also wait where SPDK is out of I/O descriptors.
            if !is_aligned(device, place.offset, &span) || !start_piece(read, device, below, place.offset, &span) {
                (*read).needs_copy = true;
            }
            range.start += span.bytes as u64;
        }
    }
}

/// Whether a device can read from this offset straight into this span.
#[inline]
fn is_aligned(device: &Bdev, offset: u64, span: &Span) -> bool {
    // Both are powers of two, and a mask spares each piece a division.
    let block_mask = u64::from(device.info().block_bytes - 1);
    let address_mask = device.info().memory_alignment - 1;
    offset & block_mask == 0 && span.bytes as u64 & block_mask == 0 && span.start.addr() & address_mask == 0
}

/// Submits one piece, and returns whether SPDK has accepted it.
///
/// # Safety
/// The caller holds a count of the read. The span is the read's, and `below` is this thread's channel to the device.
#[inline]
unsafe fn start_piece(read: Read, device: &Bdev, below: &RawChannel, offset: u64, span: &Span) -> bool {
    let descriptor = device.as_open().descriptor.raw();
    let data = span.start.cast();
    let bytes = span.bytes as u64;
    // SAFETY: the piece's own count keeps the read, with its memory and its channel, until the callback.
    unsafe {
        (*read).unfinished += 1;
        let result = sys::spdk_bdev_read(
            descriptor,
            below.raw(),
            data,
            offset,
            bytes,
            Some(on_piece),
            read.cast(),
        );
        if result != 0 {
            (*read).unfinished -= 1;
        }
        result == 0
    }
}

unsafe extern "C" fn on_piece(io: *mut sys::spdk_bdev_io, success: bool, argument: *mut c_void) {
    let read: Read = argument.cast();
    // SAFETY: SPDK calls this once for each piece, on the read's thread, and the piece is counted.
    unsafe {
        sys::spdk_bdev_free_io(io);
        if !success {
            (*read).failed = true;
        }
        finish_one(read);
    }
}

/// Gives up one count of a read. The last count completes the read, or begins its copy.
///
/// # Safety
/// The caller holds a count of the read, and does not use the read again.
#[inline]
unsafe fn finish_one(read: Read) {
    // SAFETY: the read ends only with its last count.
    unsafe {
        debug_assert!((*read).unfinished > 0);
        (*read).unfinished -= 1;
        // The object's space may have been reused while it was being read.
        if !channel_of(read).bdev().object.is_in_place() {
            (*read).needs_copy = true;
        }
        if (*read).unfinished > 0 {
            return;
        }
        if (*read).needs_copy && !(*read).failed {
            copy(read);
        } else {
            sys::kantele_read_complete(read.cast());
        }
    }
}

/// A read that another thread is filling, with the way back to the read's own thread.
struct Away {
    read: Read,
    home: *mut sys::spdk_thread,
}

// SAFETY: nothing else touches the read meanwhile, and its thread cannot end while it has I/O.
unsafe impl Send for Away {}

impl Away {
    fn complete_at_home(self, failed: bool) {
        // SAFETY: this value is the only way to the read, and is used up here.
        unsafe {
            (*self.read).failed = failed;
            sys::kantele_thread_send(self.home, Some(sys::kantele_read_complete), self.read.cast());
        }
    }
}

/// Has the store read and check the whole range, and copies it into the read's memory.
///
/// # Safety
/// The read has nothing in flight, and the caller does not use it again.
#[cold]
unsafe fn copy(read: Read) {
    // SAFETY: the read has not been completed.
    let state = unsafe { &*read };
    // SAFETY: only a message to this thread completes the read, so not before this function returns.
    let object = &unsafe { channel_of(read) }.bdev().object;
    let range = range_in_object(state, object.bytes());
    let mut cursor = Cursor::at_start_of(state);
    // SAFETY: it only reads a thread-local value.
    let home = unsafe { sys::spdk_get_thread() };
    let away = Away { read, home };

    // SAFETY: the bytes are delivered before the read is completed.
    let deliver = move |bytes: &[u8]| unsafe { cursor.fill_from(bytes) };
    object.read(range, deliver, move |outcome| {
        if let Err(error) = &outcome {
            log::error!("a read from an object bdev failed: {error}");
        }
        away.complete_at_home(outcome.is_err());
    });
}
