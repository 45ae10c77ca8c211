//! Between Rust's strings and C's.
#![expect(unsafe_code)]

use std::ffi::{CStr, CString, c_char};

/// Makes a C string. A NUL inside is spelt out, so that it cannot cut the text short.
pub fn to_c(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("it has no NUL left")
}

/// Copies a C string, and replaces what is not UTF-8.
///
/// # Safety
/// `text` points to a C string.
pub unsafe fn from_c(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

/// The text of one of the shim's string constants.
pub const fn of_constant(with_nul: &'static [u8]) -> &'static str {
    let (without_nul, _) = with_nul.split_at(with_nul.len() - 1);
    match str::from_utf8(without_nul) {
        Ok(text) => text,
        Err(_) => panic!("the shim's constants are ASCII"),
    }
}
