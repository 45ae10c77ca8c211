//! A queue pair with a completion queue of its own. RC and DC post through the same extended calls.
//!
//! Invariants:
//! - Every request is signalled, so each has one completion, and completions come in the order of posting.
//! - The queue pair is destroyed before its completion queue, and both before their device.

use std::ffi::{CStr, c_int};
use std::net::Ipv6Addr;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use kantele_token::Endpoint;

use crate::address_handle::DcAddress;
use crate::device::Device;
use crate::error::{Error, check, created};
use crate::memory::Access;
use crate::route::Route;
use crate::sys::{self, verbs};

/// Each try waits for 4.096 us << 16, and so a silent peer is given up after about 2 s.
pub(crate) const ACK_TIMEOUT: u8 = 16;
/// Not 7, which Soft-RoCE takes to mean "for ever".
pub(crate) const RETRIES: u8 = 6;
/// The code for 0.64 ms, which is what the other implementations use.
pub(crate) const RNR_TIMER: u8 = 12;
/// The shim's client allows one outstanding READ.
const SHIM_READ_DEPTH: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opcode {
    /// From the peer's memory into local memory.
    Read,
    /// From local memory into the peer's.
    Write,
}

/// One RDMA READ or WRITE.
pub struct WorkRequest {
    pub opcode: Opcode,
    pub local_start: *mut u8,
    pub bytes: u32,
    pub local_key: u32,
    pub remote_address: u64,
    pub remote_key: u32,
}

struct CompletionQueue(NonNull<sys::ibv_cq>);

impl CompletionQueue {
    fn new(device: &Device) -> Result<Self, Error> {
        let entries = 2 * QueuePair::DEPTH.cast_signed();
        // SAFETY: the context is open, and a queue that is only polled needs no channel.
        let raw = unsafe { (verbs().ibv_create_cq)(device.context.as_ptr(), entries, null_mut(), null_mut(), 0) };
        Ok(Self(created("ibv_create_cq", raw)?))
    }

    /// Takes the oldest completion. This is verbs.h's inline `ibv_poll_cq`.
    #[inline]
    fn poll(&mut self) -> Result<Option<sys::ibv_wc>, Error> {
        let queue = self.0.as_ptr();
        let mut completion = sys::ibv_wc::default();
        // SAFETY: the queue and its context exist, and there is room for the one entry that is asked for.
        let count = unsafe {
            let poll = (*(*queue).context)
                .ops
                .poll_cq
                .expect("every provider has this function");
            poll(queue, 1, &raw mut completion)
        };
        check("ibv_poll_cq", count.min(0))?;
        Ok((count > 0).then_some(completion))
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its one queue pair has been destroyed, or was never made.
        unsafe { (verbs().ibv_destroy_cq)(self.0.as_ptr()) };
    }
}

/// Once a queue pair is dropped, the NIC does nothing more for it.
pub struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    completions: CompletionQueue,
    device: Arc<Device>,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for QueuePair {}

/// Makes an RC queue pair. This is verbs.h's inline `ibv_create_qp_ex`.
fn create_rc(device: &Device, attributes: &mut sys::ibv_qp_init_attr_ex) -> Result<NonNull<sys::ibv_qp>, Error> {
    let context = device.context.as_ptr();
    // SAFETY: every context of rdma-core ends a `verbs_context`, and that has had this field for longer than the other
    // calls used here have existed.
    let create: Option<sys::CreateQpEx> = unsafe { *context.byte_sub(sys::CREATE_QP_EX_BEFORE_CONTEXT).cast() };
    let Some(create) = create else {
        return Err(Error::of_call("ibv_create_qp_ex")(std::io::ErrorKind::Unsupported));
    };
    // SAFETY: the context is open, and the attributes are valid for the call.
    created("ibv_create_qp_ex", unsafe { create(context, attributes) })
}

impl QueuePair {
    /// How many requests may be outstanding.
    pub const DEPTH: u32 = 16;

    /// Makes a queue pair of any kind. `create` gets the attributes of an RC queue pair, may change them, and makes
    /// the call that fits its kind.
    pub(crate) fn create_with(
        device: &Arc<Device>,
        create: impl FnOnce(&mut sys::ibv_qp_init_attr_ex) -> Result<NonNull<sys::ibv_qp>, Error>,
    ) -> Result<Self, Error> {
        let completions = CompletionQueue::new(device)?;
        let mut attributes = sys::ibv_qp_init_attr_ex {
            send_cq: completions.0.as_ptr(),
            recv_cq: completions.0.as_ptr(),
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
            send_ops_flags: sys::IBV_QP_EX_WITH_RDMA_WRITE | sys::IBV_QP_EX_WITH_RDMA_READ,
            ..Default::default()
        };
        Ok(Self {
            raw: create(&mut attributes)?,
            completions,
            device: device.clone(),
        })
    }

    /// Makes an RC queue pair that is to be connected by [`QueuePair::pair`].
    pub fn unpaired(device: &Arc<Device>, access: Access, route: Route) -> Result<Self, Error> {
        let queue_pair = Self::create_with(device, |attributes| create_rc(device, attributes))?;
        queue_pair.initialise(route, Some(access))?;
        Ok(queue_pair)
    }

    /// Takes the step to INIT, which gives the queue pair its port and its partition.
    pub(crate) fn initialise(&self, route: Route, access: Option<Access>) -> Result<(), Error> {
        let mut attributes = sys::ibv_qp_attr {
            port_num: self.device.port,
            pkey_index: route.pkey_index,
            ..Default::default()
        };
        let mut mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        if let Some(access) = access {
            attributes.qp_access_flags = access.flags();
            mask |= sys::IBV_QP_ACCESS_FLAGS;
        }
        self.modify(sys::IBV_QPS_INIT, attributes, mask)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair exists until it is dropped.
        unsafe { self.raw.as_ref() }.qp_num
    }

    /// What the peer must know to pair with this queue pair.
    pub fn endpoint(&self, gid: Ipv6Addr) -> Endpoint {
        Endpoint {
            queue_pair: self.number(),
            gid,
            port: self.device.port,
            lid: self.device.lid,
        }
    }

    /// Connects as the shim does: each side sends from its own sequence number.
    pub fn pair(&self, peer: Endpoint, peer_sequence: u32, own_sequence: u32, route: Route) -> Result<(), Error> {
        let source = self.device.gid_towards(peer.gid, route)?;
        let attributes = sys::ibv_qp_attr {
            path_mtu: self.device.port_attributes()?.active_mtu,
            ah_attr: self.device.address_vector(source, peer.address(), route),
            dest_qp_num: peer.queue_pair,
            rq_psn: peer_sequence,
            max_dest_rd_atomic: SHIM_READ_DEPTH,
            min_rnr_timer: RNR_TIMER,
            ..Default::default()
        };
        let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        let responder = sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        self.modify(sys::IBV_QPS_RTR, attributes, path | responder)?;
        self.make_ready_to_send(own_sequence, SHIM_READ_DEPTH)
    }

    /// Takes the step to RTS.
    pub(crate) fn make_ready_to_send(&self, sequence: u32, read_depth: u8) -> Result<(), Error> {
        let attributes = sys::ibv_qp_attr {
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            sq_psn: sequence,
            max_rd_atomic: read_depth,
            ..Default::default()
        };
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        let sender = sys::IBV_QP_SQ_PSN | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(sys::IBV_QPS_RTS, attributes, retries | sender)
    }

    /// Takes the queue pair to a state, and sets those of the attributes that the mask names.
    pub(crate) fn modify(&self, state: u32, mut attributes: sys::ibv_qp_attr, mask: c_int) -> Result<(), Error> {
        attributes.qp_state = state;
        let mask = mask | sys::IBV_QP_STATE;
        // SAFETY: the queue pair exists until it is dropped, and the attributes are a local.
        let result = unsafe { (verbs().ibv_modify_qp)(self.raw.as_ptr(), &raw mut attributes, mask) };
        check("ibv_modify_qp", result)
    }

    /// Posts a request. `destination` is given exactly if this is a DC initiator.
    ///
    /// # Safety
    /// The local memory is registered under the key, and belongs to the NIC until the request has completed or this
    /// queue pair has been dropped. `destination` lives as long.
    pub unsafe fn post(&mut self, request: &WorkRequest, destination: Option<&DcAddress>) -> Result<(), Error> {
        const PRESENT: &str = "the queue pair was made with this operation";
        let local_address = request.local_start.addr() as u64;
        // SAFETY: these are verbs.h's inline `ibv_wr_*` calls, in the order that its manual asks for.
        let result = unsafe {
            let extended = (verbs().ibv_qp_to_qp_ex)(self.raw.as_ptr());
            let start = (*extended).wr_start.expect(PRESENT);
            let set_operation = match request.opcode {
                Opcode::Read => (*extended).wr_rdma_read.expect(PRESENT),
                Opcode::Write => (*extended).wr_rdma_write.expect(PRESENT),
            };
            let set_memory = (*extended).wr_set_sge.expect(PRESENT);
            let complete = (*extended).wr_complete.expect(PRESENT);

            start(extended);
            (*extended).wr_flags = sys::IBV_SEND_SIGNALED;
            set_operation(extended, request.remote_key, request.remote_address);
            if let Some(destination) = destination {
                destination.set_on(extended);
            }
            set_memory(extended, request.local_key, local_address, request.bytes);
            complete(extended)
        };
        check("ibv_wr_complete", result)
    }

    /// Takes the oldest request's completion, if it is there, and returns its count of bytes. Only a READ has a count.
    pub fn poll(&mut self) -> Result<Option<usize>, Error> {
        let Some(completion) = self.completions.poll()? else {
            return Ok(None);
        };
        match completion.status {
            sys::IBV_WC_SUCCESS => Ok(Some(completion.byte_len as usize)),
            sys::IBV_WC_RETRY_EXC_ERR => Err(Error::NoAnswer),
            status => {
                // SAFETY: the call returns a static string for any value.
                let name = unsafe { CStr::from_ptr((verbs().ibv_wc_status_str)(status).cast()) };
                Err(Error::Completion(name.to_string_lossy().into_owned()))
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it exists, and is not used again. This fails only when the device is gone, and its DMA with it.
        unsafe { (verbs().ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
