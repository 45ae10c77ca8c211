//! One port of a NIC, with a protection domain.
//!
//! Invariants:
//! - The context is open for as long as the [`Device`] lives, even after the NIC has vanished. Calls on it then fail.
//! - Whatever is made in the domain holds the [`Device`], so the domain goes last.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use kantele_token::Port;

use crate::device_list::DeviceList;
use crate::error::{Error, check, created};
use crate::route::{Gid, PortState, Route};
use crate::sys::{self, verbs};

/// Enough hops for routed RoCE.
const HOP_LIMIT: u8 = 64;
/// The GID table of all ports must fit, and the kernel's interface gives its size in 16 bits.
const GID_ENTRIES_MAX: usize = u16::MAX as usize / size_of::<sys::ibv_gid_entry>();
const READ_DEPTH_MAX: u8 = 16;
const INFINIBAND_SERVICE_LEVEL_MAX: u16 = 15;
const ROCE_SERVICE_LEVEL_MAX: u16 = 7;

pub struct Device {
    pub name: String,
    pub port: u8,
    pub lid: u16,
    pub is_infiniband: bool,
    /// How many RDMA READs a queue pair may have outstanding, as initiator and as target.
    pub(crate) read_depth: u8,
    /// The context belongs to the CM library, so that the connections which the CM makes are on it.
    pub(crate) context: NonNull<sys::ibv_context>,
    pub(crate) domain: NonNull<sys::ibv_pd>,
    /// The NIC's character device in sysfs, where this process can see that.
    sysfs_entry: Option<PathBuf>,
    /// Keeps the context open.
    _list: DeviceList,
}

// SAFETY: libibverbs and librdmacm are thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// # Safety
/// The context is open.
unsafe fn query_port(context: NonNull<sys::ibv_context>, port: u8) -> Result<sys::ibv_port_attr, Error> {
    let mut attributes = sys::ibv_port_attr::default();
    // SAFETY: the output is a local. The exported function fills an older structure, which is a prefix of this one.
    let result = unsafe { (verbs().ibv_query_port)(context.as_ptr(), port, (&raw mut attributes).cast()) };
    check("ibv_query_port", result)?;
    Ok(attributes)
}

/// The number and the attributes of the wanted port, or else of the first active one.
///
/// # Safety
/// The context is open.
unsafe fn find_port(
    context: NonNull<sys::ibv_context>,
    port_count: u8,
    wanted: Option<u8>,
) -> Option<(u8, sys::ibv_port_attr)> {
    for port in 1..=port_count {
        // SAFETY: by this function's contract.
        let Ok(attributes) = (unsafe { query_port(context, port) }) else {
            continue;
        };
        let is_wanted = match wanted {
            Some(wanted) => wanted == port,
            None => attributes.state == sys::IBV_PORT_ACTIVE,
        };
        if is_wanted {
            return Some((port, attributes));
        }
    }
    None
}

fn read_depth(limits: &sys::ibv_device_attr) -> u8 {
    let depth = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
    let depth = depth.clamp(1, READ_DEPTH_MAX.into());
    depth.try_into().expect("the depth has been clamped")
}

/// The bytes that a value of `enum ibv_mtu` stands for.
pub(crate) fn mtu_bytes(mtu: u32) -> u32 {
    128 << mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
}

impl Device {
    /// The names of this machine's devices.
    pub fn names() -> Result<Vec<String>, Error> {
        Ok(DeviceList::scan()?.names())
    }

    /// Opens a port of a device. Without a number, it is the first port that is active.
    pub fn open(name: &str, port: Option<u8>) -> Result<Arc<Self>, Error> {
        let list = DeviceList::scan()?;
        let Some(listed) = list.devices().find(|device| device.name == name) else {
            return Err(Error::NoDevice {
                wanted: name.into(),
                present: list.names(),
            });
        };
        let context = listed.context;

        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the list keeps the context open, and the output is a local.
        let result = unsafe { (verbs().ibv_query_device)(context.as_ptr(), &raw mut limits) };
        check("ibv_query_device", result)?;

        // SAFETY: the list keeps the context open.
        let found = unsafe { find_port(context, limits.phys_port_cnt, port) };
        let (port, attributes) = found.ok_or_else(|| Error::NoPort(name.into()))?;

        // SAFETY: an open context has a device, whose path ends in a zero byte.
        let sysfs_entry = unsafe { CStr::from_ptr((*context.as_ref().device).dev_path.as_ptr()) };
        let sysfs_entry = PathBuf::from(&*sysfs_entry.to_string_lossy());

        // SAFETY: the list keeps the context open.
        let domain = unsafe { (verbs().ibv_alloc_pd)(context.as_ptr()) };
        let domain = created("ibv_alloc_pd", domain)?;
        Ok(Arc::new(Self {
            name: name.into(),
            port,
            lid: attributes.lid,
            is_infiniband: attributes.link_layer != sys::IBV_LINK_LAYER_ETHERNET,
            read_depth: read_depth(&limits),
            context,
            domain,
            sysfs_entry: sysfs_entry.exists().then_some(sysfs_entry),
            _list: list,
        }))
    }

    pub(crate) fn port_attributes(&self) -> Result<sys::ibv_port_attr, Error> {
        // SAFETY: the context is open for as long as this device lives.
        unsafe { query_port(self.context, self.port) }
    }

    /// Whether the NIC is a ConnectX, and its own library is there.
    pub fn is_mlx5(&self) -> bool {
        let Ok(mlx5) = sys::load_mlx5() else {
            return false;
        };
        // SAFETY: the context is open, and has a device.
        unsafe { (mlx5.mlx5dv_is_supported)(self.context.as_ref().device) }
    }

    /// Asks the kernel and the NIC for the port's state, which is too slow for a reactor. This fails once the device
    /// has vanished.
    pub fn state(&self) -> Result<PortState, Error> {
        // Some drivers go on answering for a device that is being removed, and wait for it to be closed.
        if self.sysfs_entry.as_ref().is_some_and(|entry| !entry.exists()) {
            return Err(Error::Vanished(self.name.clone()));
        }
        let attributes = self.port_attributes()?;
        Ok(PortState {
            is_infiniband: self.is_infiniband,
            is_active: attributes.state == sys::IBV_PORT_ACTIVE,
            mtu_bytes: mtu_bytes(attributes.active_mtu),
            gids: self.gids()?,
        })
    }

    /// The GIDs of all of the NIC's ports.
    fn gid_table(&self) -> Result<Vec<sys::ibv_gid_entry>, Error> {
        const NO_FLAGS: u32 = 0;
        let mut table = vec![sys::ibv_gid_entry::default(); GID_ENTRIES_MAX];
        let context = self.context.as_ptr();
        let entry_bytes = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the table has room for as many entries as are asked for.
        let count =
            unsafe { (verbs()._ibv_query_gid_table)(context, table.as_mut_ptr(), table.len(), NO_FLAGS, entry_bytes) };
        if count < 0 {
            check("ibv_query_gid_table", count.try_into().unwrap_or(-1))?;
        }
        table.truncate(count.cast_unsigned());
        Ok(table)
    }

    fn gids(&self) -> Result<Vec<Gid>, Error> {
        let mut gids = Vec::new();
        for entry in self.gid_table()? {
            // An address vector has only 8 bits for the index.
            if entry.port_num == u32::from(self.port)
                && let Ok(index) = entry.gid_index.try_into()
            {
                gids.push(Gid {
                    index,
                    address: entry.gid.0.into(),
                    is_routable: entry.gid_type != sys::IBV_GID_TYPE_ROCE_V1,
                });
            }
        }
        Ok(gids)
    }

    /// The GID from which to reach a peer, in the port's present state. See [`PortState::gid_towards`].
    pub fn gid_towards(&self, peer: Ipv6Addr, route: Route) -> Result<Gid, Error> {
        let gid = self.state()?.gid_towards(peer, route);
        gid.ok_or_else(|| Error::NoGid(self.name.clone()))
    }

    /// Names a setting that this port cannot take. The NIC would cut it to size, or refuse it without saying which.
    pub fn check_route(&self, route: Route) -> Result<(), Error> {
        let service_level_max = if self.is_infiniband {
            INFINIBAND_SERVICE_LEVEL_MAX
        } else {
            ROCE_SERVICE_LEVEL_MAX
        };
        self.check_setting("service level", route.service_level.into(), service_level_max)?;

        let pkey_index_max = self.port_attributes()?.pkey_tbl_len.saturating_sub(1);
        self.check_setting("pkey index", route.pkey_index, pkey_index_max)?;

        if let Some(index) = route.gid_index
            && self.gids()?.iter().all(|gid| gid.index != index)
        {
            let device = self.name.clone();
            return Err(Error::NoGidIndex { device, index });
        }
        Ok(())
    }

    fn check_setting(&self, setting: &'static str, value: u16, max: u16) -> Result<(), Error> {
        if value <= max {
            return Ok(());
        }
        Err(Error::BadSetting {
            device: self.name.clone(),
            setting,
            value,
            max,
        })
    }

    /// Describes the way from one of this port's GIDs to a peer.
    pub(crate) fn address_vector(&self, source: Gid, peer: Port, route: Route) -> sys::ibv_ah_attr {
        let mut vector = sys::ibv_ah_attr {
            dlid: peer.lid,
            sl: route.service_level,
            port_num: self.port,
            ..Default::default()
        };
        if let Some(gid) = peer.gid {
            vector.is_global = 1;
            vector.grh.dgid = sys::ibv_gid(gid.octets());
            vector.grh.sgid_index = source.index;
            vector.grh.hop_limit = HOP_LIMIT;
            vector.grh.traffic_class = route.traffic_class;
        }
        vector
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain held this device, and is gone.
        unsafe { (verbs().ibv_dealloc_pd)(self.domain.as_ptr()) };
    }
}
