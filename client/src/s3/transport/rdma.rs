//! The client's end of each RDMA dialect. The client posts nothing: it only lets the server reach registered memory.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kantele_token::{Peer, as_gid};
use kantele_verbs::{DcTarget, Device, Listener, Route};
use rustix::event::{PollFd, PollFlags, poll};

use super::shim::{IdlePairings, ShimPairing};
use crate::s3::config::{Config, Transport};
use crate::s3::error::Error;
use crate::s3::http::HttpClient;

/// What the client keeps open so that the server can reach it.
enum Dialect {
    Dc(DcTarget),
    Rc(ListenerThread),
    Shim(IdlePairings),
}

/// An RDMA device of this machine, set up for one dialect.
pub struct RdmaAdapter {
    device: Arc<Device>,
    /// The client's own GID.
    gid: Ipv6Addr,
    route: Route,
    dialect: Dialect,
}

/// A thread that accepts the server's connections, in the dialect hipobj-rc-v3. It ends when this value is dropped.
struct ListenerThread {
    address: SocketAddr,
    /// The thread watches the other end of this stream.
    _stop: UnixStream,
}

impl ListenerThread {
    fn start(device: &Arc<Device>, own_address: IpAddr) -> Result<Self, Error> {
        let any_port = SocketAddr::new(own_address, 0);
        let listener = Listener::bind(device, any_port).map_err(Error::rdma)?;
        let address = listener.address;
        let (stop, stop_signal) = UnixStream::pair().map_err(Error::system("make a socket"))?;
        std::thread::Builder::new()
            .name("rdma-listener".into())
            .spawn(move || accept_until_stopped(listener, &stop_signal))
            .map_err(Error::system("start a thread"))?;
        Ok(Self { address, _stop: stop })
    }
}

fn accept_until_stopped(mut listener: Listener, stop_signal: &UnixStream) {
    loop {
        let mut watched = [
            PollFd::new(stop_signal, PollFlags::IN),
            PollFd::new(&listener, PollFlags::IN),
        ];
        let has_events = poll(&mut watched, None).is_ok();
        let [stop, _] = &watched;
        if has_events && !stop.revents().is_empty() {
            return;
        }
        listener.handle_events();
    }
}

fn has_address(device: &Device, address: IpAddr) -> bool {
    let Ok(port) = device.state() else {
        return false;
    };
    port.gids.iter().any(|gid| gid.address == as_gid(address))
}

/// Opens the device that the config names, or else the one that has the address, or else the first active one.
fn open_device(config: &Config, own_address: IpAddr) -> Result<Arc<Device>, Error> {
    if let Some(name) = &config.rdma_device {
        return Device::open(name, None).map_err(Error::rdma);
    }
    let mut first_active = None;
    for name in Device::names().map_err(Error::rdma)? {
        let Ok(device) = Device::open(&name, None) else {
            continue;
        };
        if has_address(&device, own_address) {
            return Ok(device);
        }
        first_active.get_or_insert(device);
    }
    first_active.ok_or_else(|| Error::Rdma("this machine has no active RDMA device".into()))
}

fn unequal_mtus(device: &Device, own_mtu: u32, target_mtus: &[u32]) -> Error {
    let name = &device.name;
    let target_mtus: Vec<String> = target_mtus.iter().map(u32::to_string).collect();
    let target_mtus = target_mtus.join(" and ");
    Error::Rdma(format!(
        "DC needs equal MTUs, but that of {name} is {own_mtu}, and the target has {target_mtus}"
    ))
}

impl RdmaAdapter {
    /// Opens a device for the `wanted` dialect.
    ///
    /// [`Transport::Rdma`] means DC if the device has DC and has the MTU of each of the target's devices, and else RC.
    /// `target_mtus` is empty where the server does not tell its MTUs.
    pub fn open(
        config: &Config,
        wanted: Transport,
        towards_server: IpAddr,
        target_mtus: &[u32],
    ) -> Result<Self, Error> {
        let own_address = config.rdma_address.unwrap_or(towards_server);
        let device = open_device(config, own_address)?;
        let route = Route {
            gid_index: config.gid_index,
            traffic_class: config.traffic_class,
            service_level: config.service_level,
            pkey_index: config.pkey_index,
        };
        device.check_route(route).map_err(Error::rdma)?;
        let gid = device.gid_towards(as_gid(own_address), route).map_err(Error::rdma)?;
        let gid = gid.address;

        // A RoCE GID is an IP address. On InfiniBand the connection manager takes the address of IPoIB.
        let listener_address = if device.is_infiniband {
            own_address
        } else {
            gid.to_canonical()
        };
        let open_rc = || ListenerThread::start(&device, listener_address).map(Dialect::Rc);
        let open_dc = || DcTarget::new(&device, gid, config.dc_key, route).map(Dialect::Dc);

        // DC does not negotiate the MTU, and with unequal ones a download can be confirmed and never arrive.
        let mtu = device.state().map_err(Error::rdma)?.mtu_bytes;
        let every_mtu_is_equal = target_mtus.iter().all(|&target_mtu| target_mtu == mtu);
        let every_mtu_differs = !target_mtus.is_empty() && !target_mtus.contains(&mtu);

        let dialect = match wanted {
            Transport::Shim => Dialect::Shim(IdlePairings::default()),
            // For a device that has no DC at all, that is the better error.
            Transport::Dc if every_mtu_differs && device.is_mlx5() => {
                return Err(unequal_mtus(&device, mtu, target_mtus));
            }
            Transport::Dc => open_dc().map_err(Error::rdma)?,
            Transport::Rdma if every_mtu_is_equal => open_dc().or_else(|_| open_rc())?,
            Transport::Rdma | Transport::Rc => open_rc()?,
            Transport::Auto | Transport::Http | Transport::SharedMemory => unreachable!("{wanted:?} is no dialect"),
        };
        Ok(Self {
            device,
            gid,
            route,
            dialect,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Whether this adapter's tokens would do for the server that `other` has been opened for.
    pub fn can_replace(&self, other: &Self) -> bool {
        // A pairing is with one server.
        let has_pairings = self.shim_pairings().is_some();
        !has_pairings
            && self.transport() == other.transport()
            && self.gid == other.gid
            && self.device.name == other.device.name
    }

    pub fn transport(&self) -> Transport {
        match self.dialect {
            Dialect::Dc(_) => Transport::Dc,
            Dialect::Rc(_) => Transport::Rc,
            Dialect::Shim(_) => Transport::Shim,
        }
    }

    pub fn shim_pairings(&self) -> Option<&IdlePairings> {
        match &self.dialect {
            Dialect::Shim(idle) => Some(idle),
            Dialect::Dc(_) | Dialect::Rc(_) => None,
        }
    }

    /// How a token names this client. In the shim's dialect it names a pairing, which must be kept until the token's
    /// request has been answered.
    pub fn peer(&self, http: &HttpClient) -> Result<(Peer, Option<ShimPairing>), Error> {
        match &self.dialect {
            Dialect::Dc(target) => Ok((target.peer, None)),
            Dialect::Rc(listener) => Ok((Peer::Dial(listener.address), None)),
            Dialect::Shim(idle) => {
                let pairing = match idle.take_fresh() {
                    Some(pairing) => pairing,
                    None => ShimPairing::connect(http, &self.device, self.gid, self.route)?,
                };
                Ok((pairing.peer(), Some(pairing)))
            }
        }
    }
}
