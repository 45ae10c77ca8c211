//! Which SPDK has been linked.
#![expect(unsafe_code)]

use std::ffi::CStr;

use spdk_sys as sys;

use super::text;

/// Whether this is the SPDK that `scripts/setup.sh` builds.
pub const IS_FALLBACK: bool = sys::KANTELE_IS_FALLBACK != 0;

/// How this SPDK spells the flag that allows a PCI device.
pub const PCI_ALLOWED_FLAG: &str = text::of_constant(sys::KANTELE_FLAG_PCI_ALLOWED);

/// The name and version of the linked SPDK, such as `SPDK v20.07`.
pub fn spdk_version() -> &'static str {
    // SAFETY: it returns a string literal.
    let version = unsafe { CStr::from_ptr(sys::kantele_spdk_version()) };
    text::of_constant(version.to_bytes_with_nul())
}
