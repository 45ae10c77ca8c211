//! A queue pair with a completion queue of its own. RC and DC post through the same extended calls.

use std::ffi::CStr;
use std::mem::offset_of;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::memory::access;
use super::sys::{self, verbs};
use super::{DcAddress, Device, Route, check, created};
use crate::Error;
use crate::token::{Endpoint, Port};

/// 4.096 us << 16 for each try, and so about 2 s until a silent peer is given up.
pub(super) const ACK_TIMEOUT: u8 = 16;
/// Soft-RoCE takes 7 to mean "for ever".
pub(super) const RETRIES: u8 = 6;
pub(super) const RNR_TIMER: u8 = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct Request {
    pub direction: Direction,
    pub local: *mut u8,
    pub bytes: u32,
    pub local_key: u32,
    pub remote: u64,
    pub remote_key: u32,
}

struct CompletionQueue(NonNull<sys::ibv_cq>);

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its one queue pair has been destroyed, or was never made.
        unsafe { verbs().ibv_destroy_cq(self.0.as_ptr()) };
    }
}

/// Once it is dropped, the NIC does nothing more for it.
pub struct QueuePair {
    pub(super) raw: NonNull<sys::ibv_qp>,
    completions: CompletionQueue,
    pub(super) device: Arc<Device>,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Requests that may be outstanding.
    pub const DEPTH: u32 = 16;

    /// `create` completes the attributes, and makes the call that fits the kind of queue pair.
    pub(super) fn with(
        device: &Arc<Device>,
        create: impl FnOnce(&mut sys::ibv_qp_init_attr_ex) -> Result<NonNull<sys::ibv_qp>, Error>,
    ) -> Result<Self, Error> {
        // SAFETY: the context is open, and the other arguments may be null.
        let queue = unsafe {
            verbs().ibv_create_cq(
                device.context.as_ptr(),
                2 * Self::DEPTH.cast_signed(),
                null_mut(),
                null_mut(),
                0,
            )
        };
        let completions = CompletionQueue(created("ibv_create_cq", queue)?);
        let mut attributes = sys::ibv_qp_init_attr_ex {
            send_cq: queue,
            recv_cq: queue,
            cap: sys::ibv_qp_cap {
                max_send_wr: Self::DEPTH,
                max_send_sge: 1,
                max_recv_wr: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: sys::IBV_QPT_RC,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: device.domain.as_ptr(),
            send_ops_flags: (sys::IBV_QP_EX_WITH_RDMA_WRITE | sys::IBV_QP_EX_WITH_RDMA_READ).into(),
            ..Default::default()
        };
        Ok(Self {
            raw: create(&mut attributes)?,
            completions,
            device: device.clone(),
        })
    }

    /// An RC queue pair to be connected by [`QueuePair::pair`]. With `remote`, the peer may read and write through it.
    pub fn unpaired(device: &Arc<Device>, remote: bool, route: Route) -> Result<Self, Error> {
        let this = Self::with(device, |attributes| {
            let context = device.context.as_ptr();
            // SAFETY: this is verbs.h's inline `ibv_create_qp_ex`. Every context of rdma-core is the last field of a
            // `verbs_context`, and that has had this function for longer than the other calls used here have existed.
            created("ibv_create_qp_ex", unsafe {
                let extended = context
                    .byte_sub(offset_of!(sys::verbs_context, context))
                    .cast::<sys::verbs_context>();
                (*extended)
                    .create_qp_ex
                    .map_or(null_mut(), |create| create(context, attributes))
            })
        })?;
        this.initialise(route, Some(access(remote)))?;
        Ok(this)
    }

    /// The step to INIT, which gives it its port and its partition.
    pub(super) fn initialise(&self, route: Route, access: Option<u32>) -> Result<(), Error> {
        let attributes = sys::ibv_qp_attr {
            port_num: self.device.port,
            pkey_index: route.pkey_index,
            qp_access_flags: access.unwrap_or(0),
            ..Default::default()
        };
        let access_mask = if access.is_some() { sys::IBV_QP_ACCESS_FLAGS } else { 0 };
        self.modify(
            sys::IBV_QPS_INIT,
            attributes,
            sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | access_mask,
        )
    }

    pub fn number(&self) -> u32 {
        // SAFETY: it exists until dropped.
        unsafe { self.raw.as_ref() }.qp_num
    }

    pub fn endpoint(&self, gid: std::net::Ipv6Addr) -> Endpoint {
        Endpoint {
            queue_pair: self.number(),
            gid,
            port: self.device.port,
            lid: self.device.lid,
        }
    }

    /// Connects as the shim does: each side sends from its own sequence number, with one read outstanding.
    pub fn pair(&self, peer: Endpoint, peer_sequence: u32, own_sequence: u32, route: Route) -> Result<(), Error> {
        let source = self.device.gid_towards(peer.gid, route)?;
        let receive = sys::ibv_qp_attr {
            path_mtu: self.device.attributes()?.active_mtu,
            ah_attr: self.device.address_vector(
                source,
                Port {
                    lid: peer.lid,
                    gid: Some(peer.gid),
                },
                route,
            ),
            dest_qp_num: peer.queue_pair,
            rq_psn: peer_sequence,
            max_dest_rd_atomic: 1,
            min_rnr_timer: RNR_TIMER,
            ..Default::default()
        };
        let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        self.modify(
            sys::IBV_QPS_RTR,
            receive,
            path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER,
        )?;
        self.make_ready_to_send(own_sequence, 1)
    }

    pub(super) fn make_ready_to_send(&self, sequence: u32, read_depth: u8) -> Result<(), Error> {
        let attributes = sys::ibv_qp_attr {
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            sq_psn: sequence,
            max_rd_atomic: read_depth,
            ..Default::default()
        };
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        self.modify(
            sys::IBV_QPS_RTS,
            attributes,
            retries | sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    pub(super) fn modify(
        &self,
        qp_state: sys::ibv_qp_state,
        attributes: sys::ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Error> {
        let (mut attributes, mask) = (
            sys::ibv_qp_attr { qp_state, ..attributes },
            (mask | sys::IBV_QP_STATE).cast_signed(),
        );
        // SAFETY: it exists until dropped, and the attributes are a local.
        check("ibv_modify_qp", unsafe {
            verbs().ibv_modify_qp(self.raw.as_ptr(), &raw mut attributes, mask)
        })
    }

    /// `destination` is given exactly if this is a DC initiator.
    ///
    /// # Safety
    /// The local memory is registered under the key, and belongs to the NIC until the request has completed or this
    /// queue pair has been dropped. `destination` lives as long.
    pub unsafe fn post(&mut self, request: &Request, destination: Option<&DcAddress>) -> Result<(), Error> {
        let missing = "the queue pair was made with these operations";
        // SAFETY: these are verbs.h's inline `ibv_wr_*` calls, in the order that its manual asks for.
        check("ibv_wr_complete", unsafe {
            let extended = verbs().ibv_qp_to_qp_ex(self.raw.as_ptr());
            (*extended).wr_start.expect(missing)(extended);
            (*extended).wr_flags = sys::IBV_SEND_SIGNALED;
            let operation = if request.direction == Direction::Read {
                (*extended).wr_rdma_read
            } else {
                (*extended).wr_rdma_write
            };
            operation.expect(missing)(extended, request.remote_key, request.remote);
            if let Some(destination) = destination {
                destination.set_on(extended);
            }
            (*extended).wr_set_sge.expect(missing)(
                extended,
                request.local_key,
                request.local.addr() as u64,
                request.bytes,
            );
            (*extended).wr_complete.expect(missing)(extended)
        })
    }

    /// The oldest request's completion, with its byte count if it was a read.
    pub fn poll(&mut self) -> Result<Option<usize>, Error> {
        let (queue, mut completion) = (self.completions.0.as_ptr(), sys::ibv_wc::default());
        // SAFETY: this is verbs.h's inline `ibv_poll_cq`, with room for the one entry that is asked for.
        let count =
            unsafe { (*(*queue).context).ops.poll_cq.expect("every provider has it")(queue, 1, &raw mut completion) };
        check("ibv_poll_cq", count.min(0))?;
        match completion.status {
            _ if count == 0 => Ok(None),
            sys::IBV_WC_SUCCESS => Ok(Some(completion.byte_len as usize)),
            sys::IBV_WC_RETRY_EXC_ERR => Err(Error::NoAnswer),
            status => {
                // SAFETY: it returns a static string for any value.
                let name = unsafe { CStr::from_ptr(verbs().ibv_wc_status_str(status)) };
                Err(Error::Completion(name.to_string_lossy().into_owned()))
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it exists, and is not used again. This fails only when the device is gone, and its DMA with it.
        unsafe { verbs().ibv_destroy_qp(self.raw.as_ptr()) };
    }
}
