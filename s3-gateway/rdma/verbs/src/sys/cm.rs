//! From `rdma/rdma_cma.h`, the connection manager. C's enumerations are `u32` here.

use std::ffi::{c_int, c_void};

use libc::sockaddr;

use super::declare::{constants, library, structures};
use super::verbs::{Char, ibv_context, ibv_qp, ibv_qp_init_attr_ex};

constants! {
    RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
    RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
    RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
    RDMA_CM_EVENT_ESTABLISHED: u32 = 9;

    RDMA_PS_TCP: u32 = 0x0106;

    RDMA_OPTION_ID: c_int = 0;
    RDMA_OPTION_ID_TOS: c_int = 0;
    RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
}

structures! {
    prefix rdma_event_channel {
        fd: c_int,
    }

    prefix rdma_cm_id {
        verbs: *mut ibv_context,
        _channel_and_context: [usize; 2],
        qp: *mut ibv_qp,
        _route: [u64; 39],
        _ps: u32,
        port_num: u8,
    }

    whole rdma_conn_param {
        _private_data: *mut c_void,
        _private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        _flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        _srq: u8,
        _qp_num: u32,
    }

    prefix rdma_cm_event {
        id: *mut rdma_cm_id,
        _listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param_conn: rdma_conn_param,
    }
}

library! {
    Cm = load_cm("librdmacm.so.1");

    fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context;
    fn rdma_free_devices(list: *mut *mut ibv_context);

    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
    fn rdma_event_str(kind: u32) -> *const Char;

    fn rdma_create_id(
        channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, user: *mut c_void, port_space: u32,
    ) -> c_int;
    fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
    fn rdma_set_option(id: *mut rdma_cm_id, level: c_int, option: c_int, value: *mut c_void, bytes: usize) -> c_int;
    fn rdma_create_qp_ex(id: *mut rdma_cm_id, attributes: *mut ibv_qp_init_attr_ex) -> c_int;

    fn rdma_resolve_addr(id: *mut rdma_cm_id, source: *mut sockaddr, peer: *mut sockaddr, timeout_ms: c_int) -> c_int;
    fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int;
    fn rdma_connect(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int;

    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16;
    fn rdma_accept(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int;
}

/// librdmacm, for use once a device has been opened.
pub fn cm() -> &'static Cm {
    load_cm().expect("opening a device has loaded the library")
}
