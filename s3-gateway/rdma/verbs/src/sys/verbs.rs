//! From `infiniband/verbs.h`. C's enumerations are `u32` here.

use std::ffi::{c_char, c_int, c_void};

use super::declare::{constants, library, structures};

/// C's `char`, which is a type of its own beside the signed and the unsigned byte.
#[repr(transparent)]
pub struct Char(c_char);

/// A GID, in network order. C has a union of views that is aligned to 8 bytes.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct ibv_gid(pub [u8; 16]);

#[cfg(test)]
impl super::conformance::CType for ibv_gid {
    fn c_name() -> String {
        "union ibv_gid".into()
    }
}

/// The structures that later headers make longer. Their declarations here end in spare room.
#[cfg(test)]
pub(super) const GROWING_STRUCTURES: [&str; 1] = ["ibv_port_attr"];

constants! {
    IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
    IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

    IBV_GID_TYPE_ROCE_V1: u32 = 1;
    IBV_LINK_LAYER_ETHERNET: u8 = 2;
    IBV_MTU_256: u32 = 1;
    IBV_MTU_4096: u32 = 5;
    IBV_PORT_ACTIVE: u32 = 4;

    IBV_QPT_RC: u32 = 2;
    IBV_QPT_DRIVER: u32 = 0xff;
    IBV_QP_INIT_ATTR_PD: u32 = 1;
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;
    IBV_QP_EX_WITH_RDMA_WRITE: u64 = 1;
    IBV_QP_EX_WITH_RDMA_READ: u64 = 1 << 4;

    IBV_QPS_INIT: u32 = 1;
    IBV_QPS_RTR: u32 = 2;
    IBV_QPS_RTS: u32 = 3;

    IBV_QP_STATE: c_int = 1;
    IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    IBV_QP_PORT: c_int = 1 << 5;
    IBV_QP_AV: c_int = 1 << 7;
    IBV_QP_PATH_MTU: c_int = 1 << 8;
    IBV_QP_TIMEOUT: c_int = 1 << 9;
    IBV_QP_RETRY_CNT: c_int = 1 << 10;
    IBV_QP_RNR_RETRY: c_int = 1 << 11;
    IBV_QP_RQ_PSN: c_int = 1 << 12;
    IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    IBV_QP_SQ_PSN: c_int = 1 << 16;
    IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    IBV_QP_DEST_QPN: c_int = 1 << 20;

    IBV_SEND_SIGNALED: u32 = 1 << 1;
    IBV_WC_SUCCESS: u32 = 0;
    IBV_WC_RETRY_EXC_ERR: u32 = 12;
}

structures! {
    opaque ibv_ah { _unused: [u8; 0], }
    opaque ibv_comp_channel { _unused: [u8; 0], }
    opaque ibv_pd { _unused: [u8; 0], }
    opaque ibv_srq { _unused: [u8; 0], }
    /// What `ibv_query_port` fills: an older, shorter form of [`ibv_port_attr`].
    opaque _compat_ibv_port_attr { _unused: [u8; 0], }

    prefix ibv_device {
        _ops_and_types: [u64; 3],
        name: [c_char; 64],
        _dev_name: [c_char; 64],
        dev_path: [c_char; 256],
    }

    prefix ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
    }

    prefix ibv_context_ops {
        _before: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        _after: [usize; 20],
    }

    whole ibv_device_attr {
        _before: [u64; 18],
        max_qp_rd_atom: c_int,
        _other_read_limits: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _other_limits: [u8; 67],
        phys_port_cnt: u8,
    }

    whole ibv_port_attr {
        state: u32,
        _max_mtu: u32,
        active_mtu: u32,
        _limits_and_counters: [u32; 5],
        pkey_tbl_len: u16,
        lid: u16,
        _subnet_and_speed: [u8; 10],
        link_layer: u8,
        _after: [u8; 81],
    }

    whole ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        _ndev_ifindex: u32,
    }

    prefix ibv_mr {
        _before: [usize; 4],
        _handle: u32,
        lkey: u32,
        rkey: u32,
    }

    prefix ibv_cq {
        context: *mut ibv_context,
    }

    whole ibv_wc {
        _wr_id: u64,
        status: u32,
        _opcode: u32,
        _vendor_err: u32,
        byte_len: u32,
        _after: [u32; 6],
    }

    whole ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        _src_path_bits: u8,
        _static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    whole ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        _srq_limit: u32,
    }

    whole ibv_srq_init_attr {
        _srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    whole ibv_qp_init_attr_ex {
        _qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        _sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _other_extensions: [u64; 7],
        send_ops_flags: u64,
    }

    whole ibv_qp_attr {
        qp_state: u32,
        _cur_qp_state: u32,
        path_mtu: u32,
        _path_mig_state: u32,
        _qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        _cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _alt_pkey_index: u16,
        _draining: [u8; 2],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alt_path: [u8; 2],
        _rate_limit: u32,
    }

    prefix ibv_qp {
        _before: [usize; 6],
        _handle: u32,
        qp_num: u32,
    }

    prefix ibv_qp_ex {
        _qp_base: [u64; 8],
        /// The lengths of these two depend on the processor.
        _qp_mutex: [u8; size_of::<libc::pthread_mutex_t>()],
        _qp_condition: [u8; size_of::<libc::pthread_cond_t>()],
        _qp_events_completed: u32,
        _comp_mask: u64,
        _wr_id: u64,
        wr_flags: u32,
        _atomics_and_windows: [usize; 4],
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        _sends: [usize; 9],
        wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        _wr_set_sge_list: usize,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
    }
}

/// Every [`ibv_context`] is the last field of a `verbs_context`, which grows at its front. Its field `create_qp_ex`
/// lies this many bytes before the context.
pub const CREATE_QP_EX_BEFORE_CONTEXT: usize = 7 * size_of::<usize>();
pub type CreateQpEx = unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;

#[cfg(test)]
pub(super) fn extended_context_claims() -> Vec<String> {
    use super::conformance::{CType, same_type};
    let distance = "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, create_qp_ex)";
    vec![
        format!("{distance} == {CREATE_QP_EX_BEFORE_CONTEXT}"),
        same_type("((struct verbs_context *)0)->create_qp_ex", &CreateQpEx::c_name()),
    ]
}

library! {
    Verbs = load_verbs("libibverbs.so.1");

    fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut _compat_ibv_port_attr) -> c_int;
    fn _ibv_query_gid_table(
        context: *mut ibv_context, entries: *mut ibv_gid_entry, entries_max: usize, flags: u32, entry_bytes: usize,
    ) -> isize;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;

    fn ibv_reg_mr_iova2(domain: *mut ibv_pd, start: *mut c_void, bytes: usize, iova: u64, access: u32) -> *mut ibv_mr;
    fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;

    fn ibv_create_cq(
        context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int,
    ) -> *mut ibv_cq;
    fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    fn ibv_wc_status_str(status: u32) -> *const Char;

    fn ibv_modify_qp(queue_pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_qp_to_qp_ex(queue_pair: *mut ibv_qp) -> *mut ibv_qp_ex;
    fn ibv_destroy_qp(queue_pair: *mut ibv_qp) -> c_int;

    fn ibv_create_ah(domain: *mut ibv_pd, attributes: *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(handle: *mut ibv_ah) -> c_int;
    fn ibv_create_srq(domain: *mut ibv_pd, attributes: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;
}

/// libibverbs, for use once a device has been opened.
pub fn verbs() -> &'static Verbs {
    load_verbs().expect("opening a device has loaded the library")
}
