//! Between SPDK's JSON and serde's, by way of text.
#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};

use serde_json::Value;
use spdk_sys as sys;

/// SPDK's writer calls this with each piece of its text.
unsafe extern "C" fn append(text: *mut c_void, piece: *const c_void, bytes: usize) -> c_int {
    // SAFETY: this is the vector in `capture`, which nothing else touches meanwhile.
    let text = unsafe { &mut *text.cast::<Vec<u8>>() };
    // SAFETY: SPDK passes this many bytes.
    let piece = unsafe { std::slice::from_raw_parts(piece.cast(), bytes) };
    text.extend_from_slice(piece);
    0
}

/// Gives `write` one of SPDK's JSON writers, and returns the value that it has written.
pub fn capture(write: impl FnOnce(*mut sys::spdk_json_write_ctx)) -> Option<Value> {
    let mut text = Vec::<u8>::new();
    // SAFETY: the vector outlives the writer, and is not touched meanwhile.
    let writer = unsafe { sys::spdk_json_write_begin(Some(append), (&raw mut text).cast(), 0) };
    if writer.is_null() {
        return None;
    }
    write(writer);
    // SAFETY: it was begun above.
    unsafe { sys::spdk_json_write_end(writer) };
    serde_json::from_slice(&text).ok()
}

/// Writes a value to one of SPDK's JSON writers.
///
/// # Safety
/// `writer` is valid, and expects a value.
pub unsafe fn write(writer: *mut sys::spdk_json_write_ctx, value: &Value) {
    let text = value.to_string();
    // SAFETY: the writer copies the text.
    unsafe { sys::spdk_json_write_val_raw(writer, text.as_ptr().cast(), text.len()) };
}
