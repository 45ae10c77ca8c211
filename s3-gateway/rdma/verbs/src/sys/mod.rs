//! The part of rdma-core's interface that Kantele uses, declared here so that building needs neither its headers nor
//! libclang. The libraries are loaded when first needed, so that both programs start where they are not installed.
//!
//! The declarations follow `infiniband/verbs.h`, `infiniband/mlx5dv.h` and `rdma/rdma_cma.h` of rdma-core 44, under
//! the OpenIB.org BSD licence: see `LICENSE.rdma-core` in this crate's folder. They keep the headers' names.
//!
//! The macros of `declare` also write each declaration down in C. A test has a C compiler compare that with the
//! system's headers: every size, offset, constant and function type.

mod cm;
#[cfg(test)]
mod conformance;
mod declare;
mod dma_buf;
mod mlx5;
mod verbs;

pub use cm::*;
pub use dma_buf::*;
pub use mlx5::*;
pub use verbs::*;
