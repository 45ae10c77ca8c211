//! Raw bindings to SPDK, and to the shim: the C files beside this crate's manifest, which `shim.h` declares. The shim
//! holds every difference between SPDK's versions.
#![allow(
    unsafe_code,
    warnings,
    clippy::all,
    clippy::pedantic,
    clippy::undocumented_unsafe_blocks
)]

include!(concat!(env!("OUT_DIR"), "/spdk.rs"));
