//! Where a request of the dynamically connected transport goes.

use std::ptr::NonNull;
use std::sync::Arc;

use kantele_token::Port;

use crate::device::Device;
use crate::error::{Error, created};
use crate::route::{Gid, Route};
use crate::sys::{self, verbs};

/// One way to a peer's port.
pub struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    pub peer: Port,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and a handle never changes.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    /// On RoCE this waits for the kernel to resolve the peer's MAC address, and the label sets the UDP source port.
    pub fn new(device: &Arc<Device>, source: Gid, peer: Port, route: Route, flow_label: u32) -> Result<Self, Error> {
        let mut vector = device.address_vector(source, peer, route);
        vector.grh.flow_label = flow_label;
        // SAFETY: the domain exists, and the vector is a local.
        let raw = unsafe { (verbs().ibv_create_ah)(device.domain.as_ptr(), &raw mut vector) };
        Ok(Self {
            raw: created("ibv_create_ah", raw)?,
            peer,
            _device: device.clone(),
        })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the requests that use the handle have completed, as `QueuePair::post` demands.
        unsafe { (verbs().ibv_destroy_ah)(self.raw.as_ptr()) };
    }
}

/// A DC target, and the way to it.
pub struct DcAddress {
    pub handle: Arc<AddressHandle>,
    /// The target's number on its NIC.
    pub number: u32,
    pub key: u64,
}

impl DcAddress {
    /// Addresses a request. This is mlx5dv.h's inline `mlx5dv_wr_set_dc_addr`.
    ///
    /// # Safety
    /// `initiator` is a DC initiator on which a request is being built.
    pub(crate) unsafe fn set_on(&self, initiator: *mut sys::ibv_qp_ex) {
        let mlx5 = sys::load_mlx5().expect("the library made the initiator");
        // SAFETY: by this function's contract, and the handle exists.
        unsafe {
            let extended = (mlx5.mlx5dv_qp_ex_from_ibv_qp_ex)(initiator);
            let set_address = (*extended).wr_set_dc_addr.expect("an initiator has this function");
            set_address(extended, self.handle.raw.as_ptr(), self.number, self.key);
        }
    }
}
