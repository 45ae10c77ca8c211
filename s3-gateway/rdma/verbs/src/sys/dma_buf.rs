//! The one function of libibverbs that came with rdma-core 34. It has a table of its own, so that an older library
//! still serves all other memory.

use std::ffi::c_int;

use super::declare::library;
use super::verbs::{ibv_mr, ibv_pd};

library! {
    DmaBufVerbs = load_dma_buf_verbs("libibverbs.so.1");

    fn ibv_reg_dmabuf_mr(
        domain: *mut ibv_pd, offset: u64, bytes: usize, iova: u64, file: c_int, access: c_int,
    ) -> *mut ibv_mr;
}
