//! The exports and their sockets.
//!
//! Invariants:
//! - There is a listener at every endpoint at which an export is offered.
//! - Each deletion stops the listeners that no export uses. If its future is dropped first, the next deletion does.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gusli_wire::install_sigbus_handler;
use kantele_runtime::{Device, DeviceInfo, Durability, Remote, Stop, StopToken, spawn, unix_socket};

use crate::counts::ExportCounts;
use crate::data_path::BOUNCE_BUFFER_BYTES;
use crate::export::{Export, ExportConfig, ExportStatus};
use crate::session::{Offer, Services, SessionStatus, serve};
use crate::socket::{Accepted, Endpoint, Listener};

/// The size of the hello's field for an export's id.
const ID_BYTES_MAX: usize = 16;
/// The longest socket path that the stock client's config holds.
const STOCK_PATH_BYTES_MAX: usize = 63;

/// Why the server refuses an operator's call.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the id {0:?} must have 1 to {ID_BYTES_MAX} printable ASCII characters, and no spaces")]
    BadId(String),
    #[error("the cookie is empty; leave it out to accept any")]
    EmptyCookie,
    #[error("export {0:?} already exists")]
    Exists(String),
    #[error("export {0:?} does not exist")]
    NoSuchExport(String),
    #[error("session {0} does not exist")]
    NoSuchSession(u64),
    #[error(
        "bdev {name:?} has blocks of {block_bytes} bytes; an export needs a power of two up to {BOUNCE_BUFFER_BYTES}"
    )]
    BlockSize { name: String, block_bytes: u32 },
    #[error(transparent)]
    BadMode(#[from] unix_socket::BadMode),
    #[error("{0} is not a loopback address; data travels in shared memory, so clients must be on this machine")]
    NotLoopback(IpAddr),
    #[error("cannot listen on {place}: {cause}")]
    Listen { place: String, cause: io::Error },
}

/// The threads that serve connections.
struct Workers {
    executors: Vec<Remote>,
    connections_dealt: AtomicUsize,
}

impl Workers {
    /// Hands a connection to the next worker in turn. It stays with that worker to its end.
    fn deal<D: Device>(&self, services: Arc<Services<D>>, accepted: Accepted, stop: StopToken) {
        let number = self.connections_dealt.fetch_add(1, Relaxed);
        let worker = &self.executors[number % self.executors.len()];
        worker.call(move || spawn(serve(services, accepted, stop)).detach());
    }
}

/// A Gusli server. It lives on one thread with an executor, where it accepts connections and deals them out.
pub struct Server<D> {
    services: Arc<Services<D>>,
    workers: Arc<Workers>,
    listeners: BTreeMap<Endpoint, Listener>,
}

impl<D: Device> Server<D> {
    /// A server with no exports, whose connections will run on these executors. There must be at least one.
    pub fn new(workers: Vec<Remote>) -> io::Result<Self> {
        assert!(!workers.is_empty());
        install_sigbus_handler();
        let workers = Workers {
            executors: workers,
            connections_dealt: AtomicUsize::new(0),
        };
        Ok(Self {
            services: Arc::new(Services::new()?),
            workers: Arc::new(workers),
            listeners: BTreeMap::new(),
        })
    }

    /// Starts to serve a device. After an error, nothing has changed.
    pub async fn create_export(&mut self, config: ExportConfig, device: D) -> Result<(), Error> {
        self.check_export(&config, device.info())?;
        let endpoints = match self.listen(&config) {
            Ok(endpoints) => endpoints,
            Err(error) => {
                self.stop_unused_listeners().await;
                return Err(error);
            }
        };
        log_new_export(&config, device.info(), &endpoints);
        let export = Export {
            config,
            device,
            counts: ExportCounts::default(),
        };
        self.services.offers.insert(Offer {
            export: Arc::new(export),
            endpoints,
            sessions: Stop::default(),
        });
        Ok(())
    }

    fn check_export(&self, config: &ExportConfig, info: &DeviceInfo) -> Result<(), Error> {
        let id = &config.id;
        let is_printable = id.bytes().all(|byte| byte.is_ascii_graphic());
        if !(1..=ID_BYTES_MAX).contains(&id.len()) || !is_printable {
            return Err(Error::BadId(id.clone()));
        }
        if config.cookie.as_deref() == Some("") {
            return Err(Error::EmptyCookie);
        }
        if self.services.offers.contains(id) {
            return Err(Error::Exists(id.clone()));
        }
        // A bounce buffer's size is a power of two, and so is whatever divides it.
        if !BOUNCE_BUFFER_BYTES.is_multiple_of(info.block_bytes as usize) {
            return Err(Error::BlockSize {
                name: info.name.clone(),
                block_bytes: info.block_bytes,
            });
        }
        Ok(())
    }

    /// Makes sure that there is a listener at each of an export's endpoints, and returns those endpoints.
    fn listen(&mut self, config: &ExportConfig) -> Result<Vec<Endpoint>, Error> {
        let mode = match &config.socket_mode {
            Some(octal) => Some(unix_socket::parse_mode(octal)?),
            None => None,
        };
        for address in [config.tcp_address, config.udp_address].into_iter().flatten() {
            if !address.is_loopback() {
                return Err(Error::NotLoopback(address));
            }
        }
        let mut endpoints = vec![self.unix_endpoint(&config.socket, mode)?];
        endpoints.extend(config.tcp_address.map(Endpoint::Tcp));
        endpoints.extend(config.udp_address.map(Endpoint::Udp));
        for endpoint in &endpoints {
            if !self.listeners.contains_key(endpoint) {
                self.start_listener(endpoint, &config.socket, mode)?;
            }
        }
        Ok(endpoints)
    }

    /// The endpoint of an export's Unix socket, which other exports may have already.
    fn unix_endpoint(&self, given_path: &Path, mode: Option<u32>) -> Result<Endpoint, Error> {
        let cannot_listen = |cause| Error::Listen {
            place: format!("{given_path:?}"),
            cause,
        };
        let path = unix_socket::canonical(given_path).map_err(cannot_listen)?;
        let is_too_long_for_stock = path.as_os_str().len() > STOCK_PATH_BYTES_MAX;
        let endpoint = Endpoint::Unix(path);
        if let Some(listener) = self.listeners.get(&endpoint)
            && mode.is_some()
            && listener.mode != mode
        {
            let cause = io::Error::other("another export has it with another socket_mode");
            return Err(cannot_listen(cause));
        }
        if is_too_long_for_stock {
            log::warn!(
                "NVIDIA's Gusli client takes socket paths of up to {STOCK_PATH_BYTES_MAX} characters, and {endpoint} is longer"
            );
        }
        Ok(endpoint)
    }

    fn start_listener(&mut self, endpoint: &Endpoint, given_path: &Path, mode: Option<u32>) -> Result<(), Error> {
        let services = self.services.clone();
        let workers = self.workers.clone();
        let on_accepted = move |accepted, stop| workers.deal(services.clone(), accepted, stop);
        let cannot_listen = |cause| Error::Listen {
            place: endpoint.to_string(),
            cause,
        };
        let listener = Listener::start(endpoint.clone(), given_path, mode, on_accepted).map_err(cannot_listen)?;
        self.listeners.insert(endpoint.clone(), listener);
        Ok(())
    }

    async fn stop_unused_listeners(&mut self) {
        let offers = &self.services.offers;
        let unused: Vec<_> = self
            .listeners
            .extract_if(.., |endpoint, _| !offers.use_endpoint(endpoint))
            .collect();
        for (_, listener) in unused {
            listener.stop().await;
        }
    }

    /// Deletes an export, and returns when its sessions have drained and let go of the device.
    pub async fn delete_export(&mut self, id: &str) -> Result<(), Error> {
        let Some(offer) = self.services.offers.remove(id) else {
            return Err(Error::NoSuchExport(id.into()));
        };
        offer.sessions.stop().await;
        self.stop_unused_listeners().await;
        Ok(())
    }

    /// The exports, in the order of their ids.
    pub fn exports(&self) -> Vec<ExportStatus> {
        let status = |export: Arc<Export<D>>| ExportStatus {
            config: export.config.clone(),
            block_size: export.device.info().block_bytes,
            num_blocks: export.device.info().blocks,
            counts: export.counts.total(),
        };
        self.services.offers.exports().into_iter().map(status).collect()
    }

    /// The sessions, oldest first.
    pub fn sessions(&self) -> Vec<SessionStatus> {
        self.services.sessions.statuses()
    }

    /// Ends a session, and returns when it has drained. Its client may connect again.
    pub async fn end_session(&self, id: u64) -> Result<(), Error> {
        let session = self.services.sessions.take_stop(id).ok_or(Error::NoSuchSession(id))?;
        session.stop().await;
        Ok(())
    }

    /// Deletes every export, and returns when no device has any client's memory.
    pub async fn stop(mut self) {
        for export in self.exports() {
            let deleted = self.delete_export(&export.config.id).await;
            deleted.expect("the export was just listed");
        }
        // The helper takes memory from devices in order, so it is done once it has caught up with this call.
        self.services.mapper.helper.run(|| ()).await;
    }
}

fn log_new_export(config: &ExportConfig, info: &DeviceInfo, endpoints: &[Endpoint]) {
    let id = &config.id;
    let places: Vec<String> = endpoints.iter().map(Endpoint::to_string).collect();
    let places = places.join(" and ");
    log::info!("Gusli export {id:?} serves bdev {:?} on {places}", info.name);
    if let Durability::Unproven(reason) = info.durability
        && !config.read_only
    {
        log::warn!("a power cut may lose completed writes to Gusli export {id:?}: {reason}");
    }
}
