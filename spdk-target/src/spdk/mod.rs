//! Safe wrappers of SPDK. What belongs to one SPDK thread is `!Send`, and there is one of ours on each reactor.
#![expect(unsafe_code)]

mod bdev;
mod channel;
mod descriptor;
pub mod examine;
mod facts;
mod foreign_memory;
pub mod framework;
mod json;
mod loans;
pub mod logger;
mod namespace;
pub mod object_bdev;
mod object_read;
mod reservation;
pub mod rpc;
pub mod worker;

pub use bdev::{Bdev, Purpose};
pub use object_bdev::ObjectBdev;

use std::ffi::CString;

const fn text(with_nul: &'static [u8]) -> &'static str {
    match str::from_utf8(with_nul.split_at(with_nul.len() - 1).0) {
        Ok(text) => text,
        Err(_) => panic!("the shim's constants are ASCII"),
    }
}

pub fn spdk_version() -> &'static str {
    // SAFETY: it returns a string literal.
    text(unsafe { std::ffi::CStr::from_ptr(spdk_sys::kantele_spdk_version()) }.to_bytes_with_nul())
}

/// Whether this is the SPDK that `scripts/setup.sh` builds.
pub const IS_FALLBACK: bool = spdk_sys::KANTELE_IS_FALLBACK != 0;

pub const PCI_ALLOWED_FLAG: &str = text(spdk_sys::KANTELE_FLAG_PCI_ALLOWED);

/// A NUL inside is spelt out, so that it cannot cut the text short.
fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("it has no NUL left")
}

/// Proof of being on SPDK's application thread, where bdevs are opened and RPCs run.
#[derive(Clone, Copy)]
pub struct AppThread(std::marker::PhantomData<*const ()>);

impl AppThread {
    /// # Safety
    /// SPDK has called the caller on that thread. It never leaves its reactor, where our tasks run only inside it.
    unsafe fn assume() -> Self {
        Self(std::marker::PhantomData)
    }
}
