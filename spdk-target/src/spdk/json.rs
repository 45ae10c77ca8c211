//! Between SPDK's JSON and serde's, by way of text.

use std::ffi::{c_int, c_void};

use serde_json::Value;
use spdk_sys as sys;

/// What `write` writes.
pub fn capture(write: impl FnOnce(*mut sys::spdk_json_write_ctx)) -> Option<Value> {
    unsafe extern "C" fn append(text: *mut c_void, bytes: *const c_void, len: usize) -> c_int {
        // SAFETY: `text` is the vector below, and SPDK passes `len` bytes.
        unsafe { (*text.cast::<Vec<u8>>()).extend_from_slice(std::slice::from_raw_parts(bytes.cast(), len)) };
        0
    }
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

/// # Safety
/// `writer` is valid, and expects a value.
pub unsafe fn write(writer: *mut sys::spdk_json_write_ctx, value: &Value) {
    let text = value.to_string();
    // SAFETY: the writer copies the text.
    unsafe { sys::spdk_json_write_val_raw(writer, text.as_ptr().cast(), text.len()) };
}
