//! The functions of `include/kantele_gusli.h`, which gives their contracts.
//!
//! `functions` is what C calls, and the only file that follows C's pointers. `types` mirrors the header's structures,
//! `status` turns errors into errno values, and `allocations` turns C's addresses into buffers.

mod allocations;
mod functions;
mod status;
mod types;
