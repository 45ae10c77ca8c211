//! One port of a NIC, with a protection domain.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use super::device_list::DeviceList;
use super::sys::{self, verbs};
use super::{Gid, PortState, Route, check, created};
use crate::Error;
use crate::token::Port;

/// Enough for routed RoCE.
const HOP_LIMIT: u8 = 64;
/// The table of all ports must fit, and the kernel's interface gives its size in 16 bits.
const GID_ENTRIES_MAX: usize = u16::MAX as usize / size_of::<sys::ibv_gid_entry>();

pub struct Device {
    pub name: String,
    pub port: u8,
    pub lid: u16,
    pub is_infiniband: bool,
    /// RDMA READs that a queue pair may have outstanding, as initiator and as target.
    pub(super) read_depth: u8,
    /// It belongs to the CM library, so that connections that the CM makes are on this context.
    pub(super) context: NonNull<sys::ibv_context>,
    pub(super) domain: NonNull<sys::ibv_pd>,
    /// Its character device in sysfs, where this process can see that.
    sysfs_entry: Option<PathBuf>,
    /// Keeps the context open, also after the device has vanished. Calls on it then fail.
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
    check("ibv_query_port", unsafe {
        verbs().ibv_query_port(context.as_ptr(), port, (&raw mut attributes).cast())
    })?;
    Ok(attributes)
}

impl Device {
    pub fn names() -> Result<Vec<String>, Error> {
        Ok(DeviceList::scan()?.entries().map(|(name, _)| name).collect())
    }

    /// Without `port`, the first that is active.
    pub fn open(name: &str, port: Option<u8>) -> Result<Arc<Self>, Error> {
        let list = DeviceList::scan()?;
        let Some((_, context)) = list.entries().find(|(candidate, _)| candidate == name) else {
            let present = list.entries().map(|(name, _)| name).collect();
            return Err(Error::NoDevice {
                wanted: name.into(),
                present,
            });
        };
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the list keeps the context open, and the output is a local.
        check("ibv_query_device", unsafe {
            verbs().ibv_query_device(context.as_ptr(), &raw mut limits)
        })?;
        let if_wanted = |number| {
            // SAFETY: the list keeps the context open.
            let attributes = unsafe { query_port(context, number) }.ok()?;
            let is_wanted = port.map_or(attributes.state == sys::IBV_PORT_ACTIVE, |port| port == number);
            is_wanted.then_some((number, attributes))
        };
        let (port, attributes) = (1..=limits.phys_port_cnt)
            .find_map(if_wanted)
            .ok_or_else(|| Error::NoPort(name.into()))?;
        // SAFETY: an open context has a device, whose paths end in a zero byte.
        let sysfs_entry = unsafe { CStr::from_ptr((*context.as_ref().device).dev_path.as_ptr()) };
        let sysfs_entry = PathBuf::from(&*sysfs_entry.to_string_lossy());
        Ok(Arc::new(Self {
            name: name.into(),
            port,
            lid: attributes.lid,
            is_infiniband: u32::from(attributes.link_layer) != sys::IBV_LINK_LAYER_ETHERNET,
            read_depth: limits
                .max_qp_rd_atom
                .min(limits.max_qp_init_rd_atom)
                .clamp(1, 16)
                .try_into()
                .unwrap_or(1),
            context,
            // SAFETY: the list keeps the context open.
            domain: created("ibv_alloc_pd", unsafe { verbs().ibv_alloc_pd(context.as_ptr()) })?,
            sysfs_entry: sysfs_entry.exists().then_some(sysfs_entry),
            _list: list,
        }))
    }

    pub(super) fn attributes(&self) -> Result<sys::ibv_port_attr, Error> {
        // SAFETY: the context is open for as long as this device lives.
        unsafe { query_port(self.context, self.port) }
    }

    /// Asks the kernel and the NIC, which is too slow for a reactor. It fails once the device has vanished.
    pub fn state(&self) -> Result<PortState, Error> {
        // Some drivers go on answering for a device that is being removed, and wait for it to be closed.
        if self.sysfs_entry.as_ref().is_some_and(|entry| !entry.exists()) {
            return Err(Error::Vanished(self.name.clone()));
        }
        let attributes = self.attributes()?;
        Ok(PortState {
            is_infiniband: self.is_infiniband,
            is_active: attributes.state == sys::IBV_PORT_ACTIVE,
            mtu_bytes: mtu_bytes(attributes.active_mtu),
            gids: self.gids()?,
        })
    }

    fn gids(&self) -> Result<Vec<Gid>, Error> {
        let mut table = vec![sys::ibv_gid_entry::default(); GID_ENTRIES_MAX];
        let entry_bytes = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the table has room for as many entries as are asked for.
        let count = unsafe {
            verbs()._ibv_query_gid_table(self.context.as_ptr(), table.as_mut_ptr(), table.len(), 0, entry_bytes)
        };
        check("ibv_query_gid_table", count.min(0).try_into().unwrap_or(-1))?;
        let entries = table
            .iter()
            .take(count.cast_unsigned())
            .filter(|entry| entry.port_num == u32::from(self.port));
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

    /// As [`PortState::gid_towards`], in the port's present state.
    pub fn gid_towards(&self, peer: Ipv6Addr, route: Route) -> Result<Gid, Error> {
        self.state()?
            .gid_towards(peer, route)
            .ok_or_else(|| Error::NoGid(self.name.clone()))
    }

    /// Names a setting that this port cannot take. The NIC would cut it to size, or refuse it without saying which.
    pub fn check_route(&self, route: Route) -> Result<(), Error> {
        let limits = [
            (
                "service level",
                route.service_level.into(),
                if self.is_infiniband { 15 } else { 7 },
            ),
            (
                "pkey index",
                route.pkey_index,
                self.attributes()?.pkey_tbl_len.saturating_sub(1),
            ),
        ];
        for (setting, value, max) in limits {
            if value > max {
                return Err(Error::BadSetting {
                    device: self.name.clone(),
                    setting,
                    value,
                    max,
                });
            }
        }
        match route.gid_index {
            Some(index) if self.gids()?.iter().all(|gid| gid.index != index) => Err(Error::NoGidIndex {
                device: self.name.clone(),
                index,
            }),
            _ => Ok(()),
        }
    }

    pub(super) fn address_vector(&self, source: Gid, peer: Port, route: Route) -> sys::ibv_ah_attr {
        let mut vector = sys::ibv_ah_attr {
            dlid: peer.lid,
            sl: route.service_level,
            port_num: self.port,
            ..Default::default()
        };
        if let Some(gid) = peer.gid {
            vector.is_global = 1;
            vector.grh.dgid.raw = gid.octets();
            vector.grh.sgid_index = source.index;
            vector.grh.hop_limit = HOP_LIMIT;
            vector.grh.traffic_class = route.traffic_class;
        }
        vector
    }
}

pub(super) fn mtu_bytes(mtu: sys::ibv_mtu) -> u32 {
    128 << mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain held this device, and is gone.
        unsafe { verbs().ibv_dealloc_pd(self.domain.as_ptr()) };
    }
}
