//! One port of a NIC with a protection domain, its GIDs, and memory registered with it.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use super::sys::{self, verbs};
use super::{check, created};
use crate::Error;
use crate::token::Port;

/// Enough for routed RoCE.
const HOP_LIMIT: u8 = 64;
/// The table of all ports must fit, and the kernel's interface gives its size in 16 bits.
const GID_ENTRIES_MAX: usize = u16::MAX as usize / size_of::<sys::ibv_gid_entry>();

#[derive(Clone, Copy, Debug)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    /// RoCE v2, or InfiniBand.
    pub is_routable: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub gid_index: Option<u8>,
    pub traffic_class: u8,
}

pub struct Device {
    pub name: String,
    pub port: u8,
    pub lid: u16,
    pub is_infiniband: bool,
    pub(super) mtu: sys::ibv_mtu,
    /// RDMA READs that a queue pair may have outstanding, as initiator and as target.
    pub(super) read_depth: u8,
    /// It belongs to the CM library, which keeps it open, so that connections that the CM makes are on this context.
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) domain: NonNull<sys::ibv_pd>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

fn contexts() -> Result<Vec<(String, NonNull<sys::ibv_context>)>, Error> {
    let (_, cm, mut count) = (sys::load_verbs()?, sys::load_cm()?, 0);
    // SAFETY: the list holds `count` open contexts, which outlive it, and each has a device with a name.
    unsafe {
        let list = cm.rdma_get_devices(&raw mut count);
        if list.is_null() {
            return Ok(Vec::new());
        }
        let contexts =
            std::slice::from_raw_parts(list, count.try_into().unwrap_or(0)).iter().copied().filter_map(NonNull::new);
        let name = |context: NonNull<sys::ibv_context>| {
            CStr::from_ptr((*context.as_ref().device).name.as_ptr()).to_string_lossy().into_owned()
        };
        let named = contexts.map(|context| (name(context), context)).collect();
        cm.rdma_free_devices(list);
        Ok(named)
    }
}

impl Device {
    pub fn names() -> Result<Vec<String>, Error> {
        Ok(contexts()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Without `port`, the first that is active.
    pub fn open(name: &str, port: Option<u8>) -> Result<Arc<Self>, Error> {
        let Some((_, context)) = contexts()?.into_iter().find(|(candidate, _)| candidate == name) else {
            return Err(Error::NoDevice { wanted: name.into(), present: Self::names()? });
        };
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and the output is a local.
        check("ibv_query_device", unsafe { verbs().ibv_query_device(context.as_ptr(), &raw mut limits) })?;
        let query = |number| {
            let mut state = sys::ibv_port_attr::default();
            // SAFETY: as above. The exported function fills an older structure, which is a prefix of this one.
            let result = unsafe { verbs().ibv_query_port(context.as_ptr(), number, (&raw mut state).cast()) };
            (result == 0 && port.map_or(state.state == sys::IBV_PORT_ACTIVE, |port| port == number))
                .then_some((number, state))
        };
        let (port, state) = (1..=limits.phys_port_cnt).find_map(query).ok_or_else(|| Error::NoPort(name.into()))?;
        Ok(Arc::new(Self {
            name: name.into(),
            port,
            lid: state.lid,
            is_infiniband: u32::from(state.link_layer) != sys::IBV_LINK_LAYER_ETHERNET,
            mtu: state.active_mtu,
            read_depth: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16).try_into().unwrap_or(1),
            context,
            // SAFETY: the context is open.
            domain: created("ibv_alloc_pd", unsafe { verbs().ibv_alloc_pd(context.as_ptr()) })?,
        }))
    }

    /// As they are now: they follow the addresses of the network interface.
    pub fn gids(&self) -> Result<Vec<Gid>, Error> {
        let mut table = vec![sys::ibv_gid_entry::default(); GID_ENTRIES_MAX];
        let entry_bytes = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the table has room for as many entries as are asked for.
        let count = unsafe {
            verbs()._ibv_query_gid_table(self.context.as_ptr(), table.as_mut_ptr(), table.len(), 0, entry_bytes)
        };
        check("ibv_query_gid_table", count.min(0).try_into().unwrap_or(-1))?;
        let entries = table.iter().take(count.cast_unsigned()).filter(|entry| entry.port_num == u32::from(self.port));
        let gid = |entry: &sys::ibv_gid_entry| {
            // SAFETY: both views of the union are plain bytes.
            let address = unsafe { entry.gid.raw }.into();
            Some(Gid {
                index: entry.gid_index.try_into().ok()?,
                address,
                is_routable: entry.gid_type != sys::IBV_GID_TYPE_ROCE_V1,
            })
        };
        Ok(entries.filter_map(gid).collect())
    }

    /// The GID from which to reach a peer: of its family, and as close to it as there is.
    pub fn gid_towards(&self, peer: Ipv6Addr, route: Route) -> Result<Gid, Error> {
        let same_family =
            |gid: &Gid| self.is_infiniband || gid.address.to_ipv4_mapped().is_some() == peer.to_ipv4_mapped().is_some();
        let usable =
            |gid: &Gid| route.gid_index.map_or(gid.is_routable && same_family(gid), |index| index == gid.index);
        let nearest = self.gids()?.into_iter().filter(usable).min_by_key(|gid| (gid.distance(peer), gid.index));
        nearest.ok_or_else(|| Error::NoGid(self.name.clone()))
    }

    pub(super) fn address_vector(&self, peer: Port, route: Route) -> Result<sys::ibv_ah_attr, Error> {
        let mut vector = sys::ibv_ah_attr { dlid: peer.lid, port_num: self.port, ..Default::default() };
        if let Some(gid) = peer.gid {
            vector.is_global = 1;
            vector.grh.dgid.raw = gid.octets();
            vector.grh.sgid_index = self.gid_towards(gid, route)?.index;
            (vector.grh.hop_limit, vector.grh.traffic_class) = (HOP_LIMIT, route.traffic_class);
        }
        Ok(vector)
    }

    /// With `remote`, whoever has the key and a connection to this device's domain can read and write the memory.
    ///
    /// # Safety
    /// The memory stays mapped for as long as the region lives, and nothing assumes that it is unchanged by DMA.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        bytes: usize,
        remote: bool,
    ) -> Result<MemoryRegion, Error> {
        // SAFETY: the caller vouches for the memory.
        self.registered(
            unsafe { verbs().ibv_reg_mr(self.domain.as_ptr(), start.cast(), bytes, access(remote).cast_signed()) },
            bytes,
        )
    }

    /// Opens a dma-buf, such as GPU memory, to peers from `offset` on. They address that byte as `address`.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        offset: u64,
        address: u64,
        bytes: usize,
    ) -> Result<MemoryRegion, Error> {
        let (domain, file) = (self.domain.as_ptr(), file.as_raw_fd());
        // SAFETY: the kernel keeps the buffer alive, and it is no memory that Rust has references to.
        self.registered(
            unsafe { verbs().ibv_reg_dmabuf_mr(domain, offset, bytes, address, file, access(true).cast_signed()) },
            bytes,
        )
    }

    fn registered(self: &Arc<Self>, region: *mut sys::ibv_mr, bytes: usize) -> Result<MemoryRegion, Error> {
        let region =
            NonNull::new(region).ok_or_else(|| Error::Register { bytes, cause: io::Error::last_os_error() })?;
        Ok(MemoryRegion { region, _device: self.clone() })
    }
}

pub(super) fn access(remote: bool) -> u32 {
    sys::IBV_ACCESS_LOCAL_WRITE | if remote { sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE } else { 0 }
}

impl Gid {
    /// The number of bits behind the prefix that it shares with an address.
    pub fn distance(&self, address: Ipv6Addr) -> u32 {
        128 - (self.address.to_bits() ^ address.to_bits()).leading_zeros()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain held this device, and is gone.
        unsafe { verbs().ibv_dealloc_pd(self.domain.as_ptr()) };
    }
}

/// Once it is dropped, no peer can touch the memory.
pub struct MemoryRegion {
    region: NonNull<sys::ibv_mr>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the region's fields never change.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    pub fn local_key(&self) -> u32 {
        // SAFETY: it is registered until dropped.
        unsafe { self.region.as_ref() }.lkey
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.region.as_ref() }.rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: it is registered, and not used again.
        let result = unsafe { verbs().ibv_dereg_mr(self.region.as_ptr()) };
        // After a reset the device has gone, and its DMA with it.
        assert!(matches!(result, 0 | libc::EIO), "memory that is still registered must not be reused");
    }
}
