//! The two ends of mlx5's dynamically connected transport. Untested on hardware.

use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::Arc;

use kantele_token::{Peer, Port};

use crate::device::{Device, mtu_bytes};
use crate::error::{Error, created};
use crate::memory::Access;
use crate::queue_pair::{QueuePair, RNR_TIMER};
use crate::route::{Gid, PortState, Route};
use crate::sys::{self, verbs};

/// The key that cuObject uses unless `rdma_dc_key` in `cufile.json` says otherwise.
pub const DEFAULT_DC_KEY: u64 = 0xffee_ddcc;

/// READs on the wire at once; further ones wait in the NIC. Its limit for DC is not that for RC, and can be lower.
const READ_DEPTH: u8 = 4;

/// Makes either end.
fn create_dc(
    device: &Device,
    attributes: &mut sys::ibv_qp_init_attr_ex,
    mut dc: sys::mlx5dv_qp_init_attr,
) -> Result<NonNull<sys::ibv_qp>, Error> {
    if !device.is_mlx5() {
        return Err(Error::NoDc(device.name.clone()));
    }
    attributes.qp_type = sys::IBV_QPT_DRIVER;
    // An initiator receives nothing, and a target has a shared receive queue.
    attributes.cap.max_recv_wr = 0;
    attributes.cap.max_recv_sge = 0;
    dc.comp_mask |= sys::MLX5DV_QP_INIT_ATTR_MASK_DC;

    let mlx5 = sys::load_mlx5()?;
    // SAFETY: the context is of an mlx5 device, and both sets of attributes are valid for the call.
    let raw = unsafe { (mlx5.mlx5dv_create_qp)(device.context.as_ptr(), attributes, &raw mut dc) };
    created("mlx5dv_create_qp", raw)
}

/// A DC queue pair's own address vector, which has a source and no destination.
fn source_vector(device: &Device, source: Gid, route: Route) -> sys::ibv_ah_attr {
    let nobody = Port {
        lid: 0,
        gid: Some(Ipv6Addr::UNSPECIFIED),
    };
    device.address_vector(source, nobody, route)
}

/// The server's end. It can reach any target, one request after the other.
pub struct DcInitiator {
    pub queue_pair: QueuePair,
    mtu_bytes: u32,
    source: Gid,
}

impl DcInitiator {
    pub fn new(device: &Arc<Device>, route: Route) -> Result<Self, Error> {
        // Any source will do: each request's address handle names the one that counts.
        let source = device.state()?.default_gid(route);
        let source = source.ok_or_else(|| Error::NoGid(device.name.clone()))?;

        let mut dc = sys::mlx5dv_qp_init_attr {
            comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
            create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        dc.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCI;
        let queue_pair = QueuePair::create_with(device, |attributes| create_dc(device, attributes, dc))?;
        // The kernel refuses access flags for an initiator.
        queue_pair.initialise(route, None)?;

        let path = sys::ibv_qp_attr {
            path_mtu: device.port_attributes()?.active_mtu,
            ah_attr: source_vector(device, source, route),
            ..Default::default()
        };
        queue_pair.modify(sys::IBV_QPS_RTR, path, sys::IBV_QP_PATH_MTU | sys::IBV_QP_AV)?;
        queue_pair.make_ready_to_send(0, device.read_depth.min(READ_DEPTH))?;
        Ok(Self {
            queue_pair,
            mtu_bytes: mtu_bytes(path.path_mtu),
            source,
        })
    }

    /// Whether the port is still as it was when the initiator was made. DC does not negotiate the MTU, and the kernel
    /// cannot reuse the index of a deleted GID while a queue pair has it.
    pub fn fits(&self, port: &PortState) -> bool {
        self.mtu_bytes == port.mtu_bytes && port.gids.contains(&self.source)
    }
}

/// A DC target must have one of these, though nothing is ever posted to it.
struct SharedReceiveQueue {
    raw: NonNull<sys::ibv_srq>,
    _device: Arc<Device>,
}

impl SharedReceiveQueue {
    fn new(device: &Arc<Device>) -> Result<Self, Error> {
        let mut sizes = sys::ibv_srq_init_attr::default();
        sizes.attr.max_wr = 1;
        sizes.attr.max_sge = 1;
        // SAFETY: the domain exists, and the attributes are a local.
        let raw = unsafe { (verbs().ibv_create_srq)(device.domain.as_ptr(), &raw mut sizes) };
        Ok(Self {
            raw: created("ibv_create_srq", raw)?,
            _device: device.clone(),
        })
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its one target has been destroyed, or was never made.
        unsafe { (verbs().ibv_destroy_srq)(self.raw.as_ptr()) };
    }
}

/// The client's end, which any initiator that has the key can reach.
pub struct DcTarget {
    /// Declared first, since it must go before its receive queue.
    _queue_pair: QueuePair,
    _receive_queue: SharedReceiveQueue,
    /// How a token names this target.
    pub peer: Peer,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for DcTarget {}
// SAFETY: a shared reference reaches none of them.
unsafe impl Sync for DcTarget {}

impl DcTarget {
    pub fn new(device: &Arc<Device>, gid: Ipv6Addr, key: u64, route: Route) -> Result<Self, Error> {
        let receive_queue = SharedReceiveQueue::new(device)?;

        let mut dc = sys::mlx5dv_qp_init_attr::default();
        dc.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCT;
        dc.dc_init_attr.dct_access_key = key;
        let queue_pair = QueuePair::create_with(device, |attributes| {
            attributes.srq = receive_queue.raw.as_ptr();
            // A target sends nothing.
            attributes.comp_mask = sys::IBV_QP_INIT_ATTR_PD;
            attributes.send_ops_flags = 0;
            attributes.cap = sys::ibv_qp_cap::default();
            create_dc(device, attributes, dc)
        })?;
        queue_pair.initialise(route, Some(Access::Remote))?;

        let path = sys::ibv_qp_attr {
            path_mtu: device.port_attributes()?.active_mtu,
            min_rnr_timer: RNR_TIMER,
            ah_attr: source_vector(device, device.gid_towards(gid, route)?, route),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PATH_MTU | sys::IBV_QP_MIN_RNR_TIMER | sys::IBV_QP_AV;
        queue_pair.modify(sys::IBV_QPS_RTR, path, mask)?;

        // The number is assigned only by the step to RTR.
        let number = queue_pair.number();
        let port = Port {
            lid: device.lid,
            gid: Some(gid),
        };
        Ok(Self {
            _queue_pair: queue_pair,
            _receive_queue: receive_queue,
            peer: Peer::Dc { port, number },
        })
    }
}
