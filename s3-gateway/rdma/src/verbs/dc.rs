//! All that is particular to mlx5's dynamically connected transport. Untested on hardware.

use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::Arc;

use super::device::mtu_bytes;
use super::memory::access;
use super::queue_pair::RNR_TIMER;
use super::sys::{self, verbs};
use super::{Device, Gid, PortState, QueuePair, Route, created};
use crate::Error;
use crate::token::{Peer, Port};

/// What cuObject uses unless `rdma_dc_key` in `cufile.json` says otherwise.
pub const DEFAULT_DC_KEY: u64 = 0xffee_ddcc;

/// READs on the wire at once; further ones wait in the NIC. Its limit for DC is not that for RC, and can be lower.
const READ_DEPTH: u8 = 4;

impl Device {
    pub fn is_mlx5(&self) -> bool {
        // SAFETY: the context is open, and has a device.
        sys::load_mlx5().is_ok_and(|mlx5| unsafe { mlx5.mlx5dv_is_supported(self.context.as_ref().device) })
    }

    fn create_dc(
        &self,
        attributes: &mut sys::ibv_qp_init_attr_ex,
        mut dc: sys::mlx5dv_qp_init_attr,
    ) -> Result<NonNull<sys::ibv_qp>, Error> {
        if !self.is_mlx5() {
            return Err(Error::NoDc(self.name.clone()));
        }
        attributes.qp_type = sys::IBV_QPT_DRIVER;
        // An initiator receives nothing, and a target has a shared receive queue.
        (attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (0, 0);
        dc.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_DC);
        // SAFETY: the context is of an mlx5 device, and both sets of attributes are valid for the call.
        created("mlx5dv_create_qp", unsafe {
            sys::load_mlx5()?.mlx5dv_create_qp(self.context.as_ptr(), attributes, &raw mut dc)
        })
    }

    /// A DC queue pair's own address vector has a source and no destination.
    fn source_vector(&self, source: Gid, route: Route) -> sys::ibv_ah_attr {
        self.address_vector(
            source,
            Port {
                lid: 0,
                gid: Some(Ipv6Addr::UNSPECIFIED),
            },
            route,
        )
    }
}

/// The server's end. It can reach any target, one request after the other.
pub struct DcInitiator {
    pub queue_pair: QueuePair,
    mtu_bytes: u32,
    source: Gid,
}

impl DcInitiator {
    pub fn new(device: &Arc<Device>, route: Route) -> Result<Self, Error> {
        // Each request's address handle names the source that counts.
        let source = device
            .state()?
            .default_gid(route)
            .ok_or_else(|| Error::NoGid(device.name.clone()))?;
        let mut dc = sys::mlx5dv_qp_init_attr {
            comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        dc.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCI;
        let queue_pair = QueuePair::with(device, |attributes| device.create_dc(attributes, dc))?;
        // The kernel refuses access flags for an initiator.
        queue_pair.initialise(route, None)?;
        let path_mtu = device.attributes()?.active_mtu;
        let ah_attr = device.source_vector(source, route);
        let path = sys::ibv_qp_attr {
            path_mtu,
            ah_attr,
            ..Default::default()
        };
        queue_pair.modify(sys::IBV_QPS_RTR, path, sys::IBV_QP_PATH_MTU | sys::IBV_QP_AV)?;
        queue_pair.make_ready_to_send(0, device.read_depth.min(READ_DEPTH))?;
        Ok(Self {
            queue_pair,
            mtu_bytes: mtu_bytes(path_mtu),
            source,
        })
    }

    /// Whether the port is still as it was. DC does not negotiate the MTU, and the kernel cannot reuse the index of a
    /// deleted GID while a queue pair has it.
    pub fn fits(&self, port: &PortState) -> bool {
        self.mtu_bytes == port.mtu_bytes && port.gids.contains(&self.source)
    }
}

/// One way to a peer's port.
pub struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    pub peer: Port,
    _device: Arc<Device>,
}

impl AddressHandle {
    /// On RoCE this waits for the kernel to resolve the peer's MAC address, and the label sets the UDP source port.
    pub fn new(device: &Arc<Device>, source: Gid, peer: Port, route: Route, flow_label: u32) -> Result<Self, Error> {
        let mut vector = device.address_vector(source, peer, route);
        vector.grh.flow_label = flow_label;
        // SAFETY: the domain exists, and the vector is a local.
        let raw = created("ibv_create_ah", unsafe {
            verbs().ibv_create_ah(device.domain.as_ptr(), &raw mut vector)
        })?;
        Ok(Self {
            raw,
            peer,
            _device: device.clone(),
        })
    }
}

// SAFETY: libibverbs is thread-safe, and a handle never changes.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: requests that use it have completed, as `QueuePair::post` demands.
        unsafe { verbs().ibv_destroy_ah(self.raw.as_ptr()) };
    }
}

/// Where a DC request goes.
pub struct DcAddress {
    pub handle: Arc<AddressHandle>,
    pub number: u32,
    pub key: u64,
}

impl DcAddress {
    /// # Safety
    /// `initiator` is a DC initiator on which a request is being built.
    pub(super) unsafe fn set_on(&self, initiator: *mut sys::ibv_qp_ex) {
        // SAFETY: this is mlx5dv.h's inline `mlx5dv_wr_set_dc_addr`.
        unsafe {
            let extended = sys::load_mlx5()
                .expect("it made the initiator")
                .mlx5dv_qp_ex_from_ibv_qp_ex(initiator);
            (*extended).wr_set_dc_addr.expect("initiators have it")(
                extended,
                self.handle.raw.as_ptr(),
                self.number,
                self.key,
            );
        }
    }
}

struct SharedReceiveQueue {
    raw: NonNull<sys::ibv_srq>,
    _device: Arc<Device>,
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its one target has been destroyed, or was never made.
        unsafe { verbs().ibv_destroy_srq(self.raw.as_ptr()) };
    }
}

/// The client's end, which any initiator that has the key can reach.
pub struct DcTarget {
    _queue_pair: QueuePair,
    _receive_queue: SharedReceiveQueue,
    pub peer: Peer,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for DcTarget {}
// SAFETY: a shared reference reaches none of them.
unsafe impl Sync for DcTarget {}

impl DcTarget {
    pub fn new(device: &Arc<Device>, gid: Ipv6Addr, key: u64, route: Route) -> Result<Self, Error> {
        // A target must have one, though nothing is ever posted to it.
        let mut sizes = sys::ibv_srq_init_attr::default();
        (sizes.attr.max_wr, sizes.attr.max_sge) = (1, 1);
        // SAFETY: the domain exists, and the attributes are a local.
        let raw = created("ibv_create_srq", unsafe {
            verbs().ibv_create_srq(device.domain.as_ptr(), &raw mut sizes)
        })?;
        let receive_queue = SharedReceiveQueue {
            raw,
            _device: device.clone(),
        };

        let mut dc = sys::mlx5dv_qp_init_attr::default();
        dc.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCT;
        dc.dc_init_attr.__bindgen_anon_1.dct_access_key = key;
        let queue_pair = QueuePair::with(device, |attributes| {
            (attributes.srq, attributes.comp_mask, attributes.send_ops_flags) =
                (raw.as_ptr(), sys::IBV_QP_INIT_ATTR_PD, 0);
            attributes.cap = sys::ibv_qp_cap::default();
            device.create_dc(attributes, dc)
        })?;
        queue_pair.initialise(route, Some(access(true)))?;
        let path_mtu = device.attributes()?.active_mtu;
        let ah_attr = device.source_vector(device.gid_towards(gid, route)?, route);
        let path = sys::ibv_qp_attr {
            path_mtu,
            min_rnr_timer: RNR_TIMER,
            ah_attr,
            ..Default::default()
        };
        queue_pair.modify(
            sys::IBV_QPS_RTR,
            path,
            sys::IBV_QP_PATH_MTU | sys::IBV_QP_MIN_RNR_TIMER | sys::IBV_QP_AV,
        )?;
        // The number is assigned only by the step to RTR.
        let peer = Peer::Dc {
            port: Port {
                lid: device.lid,
                gid: Some(gid),
            },
            number: queue_pair.number(),
        };
        Ok(Self {
            _queue_pair: queue_pair,
            _receive_queue: receive_queue,
            peer,
        })
    }
}
