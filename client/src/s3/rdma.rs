//! The client's end of each RDMA dialect. It posts nothing: it only lets the server reach registered memory.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Method;
use kantele_rdma::token::{self, Endpoint, Peer, as_gid, hex_field};
use kantele_rdma::verbs::{DcTarget, Device, Listener, QueuePair, Route};
use rustix::event::{PollFd, PollFlags, poll};

use super::http::{Http, Request};
use super::{Config, Error, Transport};

/// The server drops a pairing after 300 s.
const PAIRING_IDLE_MAX: Duration = Duration::from_secs(120);

/// A queue pair of the shim's dialect, which serves one request at a time.
pub struct Pairing {
    session: u128,
    last_used: Instant,
    _queue_pair: QueuePair,
}

impl Pairing {
    pub fn disconnect(self, http: &Http) {
        let request = Request::new(Method::POST, ".s3rdma-rc", "disconnect");
        // The server also lets go of it by itself.
        let _ = http.send(
            &request.header("x-amz-rdma-session", format!("{:032x}", self.session)),
            &[],
        );
    }
}

enum Dialect {
    Dc(DcTarget),
    /// The listener's thread ends when the stream is closed.
    Rc {
        address: SocketAddr,
        _stop: UnixStream,
    },
    Shim(Mutex<Vec<Pairing>>),
}

pub struct Adapter {
    pub device: Arc<Device>,
    gid: Ipv6Addr,
    route: Route,
    dialect: Dialect,
}

fn open_device(config: &Config, address: IpAddr) -> Result<Arc<Device>, Error> {
    if let Some(name) = &config.rdma_device {
        return Device::open(name, None).map_err(Error::rdma);
    }
    let names = Device::names().map_err(Error::rdma)?;
    let lacks_address = |device: &Arc<Device>| {
        !device
            .state()
            .is_ok_and(|port| port.gids.iter().any(|gid| gid.address == as_gid(address)))
    };
    let active = names.iter().filter_map(|name| Device::open(name, None).ok());
    active
        .min_by_key(lacks_address)
        .ok_or_else(|| Error::Rdma("this machine has no active RDMA device".into()))
}

fn listen(device: &Arc<Device>, address: IpAddr) -> Result<Dialect, Error> {
    let mut listener = Listener::bind(device, (address, 0).into()).map_err(Error::rdma)?;
    let (address, (_stop, stopped)) = (
        listener.address,
        UnixStream::pair().map_err(Error::system("make a socket"))?,
    );
    let serve = move || {
        loop {
            let mut files = [
                PollFd::new(&stopped, PollFlags::IN),
                PollFd::new(&listener, PollFlags::IN),
            ];
            if poll(&mut files, None).is_ok() && !files[0].revents().is_empty() {
                return;
            }
            listener.handle_events();
        }
    };
    std::thread::Builder::new()
        .name("rdma-listener".into())
        .spawn(serve)
        .map_err(Error::system("start a thread"))?;
    Ok(Dialect::Rc { address, _stop })
}

impl Adapter {
    /// With [`Transport::Rdma`] it is DC if the device has it, and has the MTU of each of the target's devices.
    /// `target_mtus` is empty where the server does not tell them.
    pub fn open(
        config: &Config,
        transport: Transport,
        towards_server: IpAddr,
        target_mtus: &[u32],
    ) -> Result<Self, Error> {
        let address = config.rdma_address.unwrap_or(towards_server);
        let device = open_device(config, address)?;
        let &Config {
            gid_index,
            traffic_class,
            service_level,
            pkey_index,
            ..
        } = config;
        let route = Route {
            gid_index,
            traffic_class,
            service_level,
            pkey_index,
        };
        device.check_route(route).map_err(Error::rdma)?;
        let gid = device.gid_towards(as_gid(address), route).map_err(Error::rdma)?.address;

        // DC does not negotiate the MTU, and with unequal ones a download can be confirmed and never arrive.
        let mtu = device.state().map_err(Error::rdma)?.mtu_bytes;
        let dc_target = || {
            DcTarget::new(&device, gid, config.dc_key, route)
                .map(Dialect::Dc)
                .map_err(Error::rdma)
        };
        // A RoCE GID is an IP address. On InfiniBand the connection manager takes that of IPoIB.
        let listener = || {
            listen(
                &device,
                if device.is_infiniband {
                    address
                } else {
                    gid.to_canonical()
                },
            )
        };
        let dialect = match transport {
            Transport::Shim => Dialect::Shim(Mutex::default()),
            Transport::Dc if target_mtus.is_empty() || target_mtus.contains(&mtu) || !device.is_mlx5() => dc_target()?,
            Transport::Dc => {
                let name = &device.name;
                let theirs = target_mtus.iter().map(u32::to_string).collect::<Vec<_>>().join(" and ");
                return Err(Error::Rdma(format!(
                    "DC needs equal MTUs, but that of {name} is {mtu}, and the target has {theirs}"
                )));
            }
            Transport::Rdma if target_mtus.iter().all(|&theirs| theirs == mtu) => {
                dc_target().or_else(|_| listener())?
            }
            _ => listener()?,
        };
        Ok(Self {
            device,
            gid,
            route,
            dialect,
        })
    }

    pub fn transport(&self) -> Transport {
        match self.dialect {
            Dialect::Dc(_) => Transport::Dc,
            Dialect::Rc { .. } => Transport::Rc,
            Dialect::Shim(_) => Transport::Shim,
        }
    }

    /// What a token names, and the pairing that it needs until its request has been answered.
    pub fn peer(&self, http: &Http) -> Result<(Peer, Option<Pairing>), Error> {
        let idle = match &self.dialect {
            Dialect::Dc(target) => return Ok((target.peer, None)),
            Dialect::Rc { address, .. } => return Ok((Peer::Dial(*address), None)),
            Dialect::Shim(idle) => idle.lock().unwrap().pop(),
        };
        let fresh = idle.filter(|pairing| pairing.last_used.elapsed() < PAIRING_IDLE_MAX);
        fresh
            .map_or_else(|| self.pair(http), Ok)
            .map(|pairing| (Peer::Paired(pairing.session), Some(pairing)))
    }

    pub fn keep(&self, pairing: Pairing) {
        if let Dialect::Shim(idle) = &self.dialect {
            idle.lock().unwrap().push(Pairing {
                last_used: Instant::now(),
                ..pairing
            });
        }
    }

    pub fn take_pairings(&self) -> Vec<Pairing> {
        let Dialect::Shim(idle) = &self.dialect else {
            return Vec::new();
        };
        std::mem::take(&mut idle.lock().unwrap())
    }

    fn pair(&self, http: &Http) -> Result<Pairing, Error> {
        let (queue_pair, own_sequence) = (
            QueuePair::unpaired(&self.device, true, self.route).map_err(Error::rdma)?,
            fastrand::u32(1..1 << 24),
        );
        let request = Request::new(Method::POST, ".s3rdma-rc", "connect")
            .header(token::HEADER, queue_pair.endpoint(self.gid))
            .header("x-amz-rdma-psn", format!("{own_sequence:06x}"));
        let response = http.send(&request, &[])?;
        let field = |name| response.header(name).unwrap_or_default();
        let peer = Endpoint::parse(field("x-amz-rdma-reply").trim_start_matches("200:"));
        let (Ok(peer), Ok(sequence), Ok(session)) = (
            peer,
            hex_field(field("x-amz-rdma-psn"), 6),
            hex_field(field("x-amz-rdma-session"), 32),
        ) else {
            return Err(Error::Rdma("the server does not speak the shim's dialect".into()));
        };
        queue_pair
            .pair(peer, sequence, own_sequence, self.route)
            .map_err(Error::rdma)?;
        Ok(Pairing {
            session,
            last_used: Instant::now(),
            _queue_pair: queue_pair,
        })
    }
}
