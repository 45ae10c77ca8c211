//! Raw bindings to SPDK, and to `shim.c`, which holds every difference between its versions.
#![allow(
    unsafe_code,
    warnings,
    clippy::all,
    clippy::pedantic,
    clippy::undocumented_unsafe_blocks
)]

include!(concat!(env!("OUT_DIR"), "/spdk.rs"));
