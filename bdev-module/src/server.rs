//! The exports and their sockets.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, Durability, Remote, Stop, StopToken, unix_socket};

use crate::admission::Admission;
use crate::budget::Budget;
use crate::counts::ExportCounts;
use crate::export::Export;
use crate::listener::{Endpoint, Listener};
use crate::mapping::Mappings;
use crate::transfer::BOUNCE_BUFFER_BYTES;
use crate::{ExportConfig, ExportStatus, SessionStatus};

const CONNECTIONS_MAX: u64 = 4096;
const ID_BYTES_MAX: usize = 16;
/// The stock client's config holds no more.
const STOCK_PATH_BYTES_MAX: usize = 63;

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

pub(crate) struct Offer<D> {
    pub export: Arc<Export<D>>,
    pub endpoints: Vec<Endpoint>,
    pub sessions: Stop,
}

/// What sessions on all threads share. None of it is touched per I/O.
pub(crate) struct Shared<D> {
    pub offers: Mutex<BTreeMap<String, Offer<D>>>,
    pub sessions: Mutex<BTreeMap<u64, SessionStatus>>,
    /// By session.
    pub endings: Mutex<BTreeMap<u64, Stop>>,
    pub connections: Budget,
    pub admission: Admission,
    pub mappings: Arc<Mappings>,
    workers: Vec<Remote>,
    next_worker: AtomicUsize,
}

impl<D> Shared<D> {
    pub fn next_worker(&self) -> &Remote {
        &self.workers[self.next_worker.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }

    pub fn find(&self, endpoint: &Endpoint, id: &str) -> Option<(Arc<Export<D>>, StopToken)> {
        let offers = self.offers.lock().unwrap();
        offers
            .get(id)
            .filter(|offer| offer.endpoints.contains(endpoint))
            .map(|offer| (offer.export.clone(), offer.sessions.token()))
    }
}

/// Lives on one thread with an executor, where it accepts connections and deals them out to the workers.
pub struct Server<D> {
    shared: Arc<Shared<D>>,
    listeners: BTreeMap<Endpoint, Listener>,
}

impl<D: Device> Server<D> {
    pub fn new(workers: Vec<Remote>) -> io::Result<Self> {
        assert!(!workers.is_empty());
        crate::install_sigbus_handler();
        let shared = Shared {
            offers: Mutex::default(),
            sessions: Mutex::default(),
            endings: Mutex::default(),
            connections: Budget::new(CONNECTIONS_MAX),
            admission: Admission::new(crate::proof::can_open_without_name()),
            mappings: Arc::new(Mappings::new()?),
            workers,
            next_worker: AtomicUsize::new(0),
        };
        Ok(Self {
            shared: Arc::new(shared),
            listeners: BTreeMap::new(),
        })
    }

    pub async fn create_export(&mut self, config: ExportConfig, device: D) -> Result<(), Error> {
        let info = device.info();
        if !(1..=ID_BYTES_MAX).contains(&config.id.len()) || !config.id.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::BadId(config.id));
        } else if config.cookie.as_deref() == Some("") {
            return Err(Error::EmptyCookie);
        } else if self.shared.offers.lock().unwrap().contains_key(&config.id) {
            return Err(Error::Exists(config.id));
        } else if !BOUNCE_BUFFER_BYTES.is_multiple_of(info.block_bytes as usize) {
            return Err(Error::BlockSize {
                name: info.name.clone(),
                block_bytes: info.block_bytes,
            });
        }

        let endpoints = match self.listen(&config) {
            Ok(endpoints) => endpoints,
            Err(error) => {
                self.stop_unused_listeners().await;
                return Err(error);
            }
        };
        let places: Vec<String> = endpoints.iter().map(Endpoint::to_string).collect();
        log::info!(
            "Gusli export {:?} serves bdev {:?} on {}",
            config.id,
            info.name,
            places.join(" and ")
        );
        if let Durability::Unproven(reason) = info.durability
            && !config.read_only
        {
            log::warn!(
                "a power cut may lose completed writes to Gusli export {:?}: {reason}",
                config.id
            );
        }
        let export = Arc::new(Export {
            config,
            device,
            counts: ExportCounts::default(),
        });
        let (id, sessions) = (export.config.id.clone(), Stop::default());
        self.shared.offers.lock().unwrap().insert(
            id,
            Offer {
                export,
                endpoints,
                sessions,
            },
        );
        Ok(())
    }

    fn listen(&mut self, config: &ExportConfig) -> Result<Vec<Endpoint>, Error> {
        let mode = config.socket_mode.as_deref().map(unix_socket::parse_mode).transpose()?;
        if let Some(address) = config
            .tcp_address
            .into_iter()
            .chain(config.udp_address)
            .find(|address| !address.is_loopback())
        {
            return Err(Error::NotLoopback(address));
        }
        let failed = |cause| Error::Listen {
            place: format!("{:?}", config.socket),
            cause,
        };
        let unix = Endpoint::Unix(unix_socket::canonical(&config.socket).map_err(failed)?);
        if self
            .listeners
            .get(&unix)
            .is_some_and(|listener| mode.is_some() && listener.mode != mode)
        {
            return Err(failed(io::Error::other(
                "another export has it with another socket_mode",
            )));
        } else if matches!(&unix, Endpoint::Unix(path) if path.as_os_str().len() > STOCK_PATH_BYTES_MAX) {
            log::warn!(
                "NVIDIA's Gusli client takes socket paths of up to {STOCK_PATH_BYTES_MAX} characters, and {unix} is longer"
            );
        }
        let endpoints: Vec<_> = [
            Some(unix),
            config.tcp_address.map(Endpoint::Tcp),
            config.udp_address.map(Endpoint::Udp),
        ]
        .into_iter()
        .flatten()
        .collect();
        for endpoint in &endpoints {
            if !self.listeners.contains_key(endpoint) {
                let listener = Listener::start(endpoint.clone(), &config.socket, mode, self.shared.clone());
                self.listeners.insert(
                    endpoint.clone(),
                    listener.map_err(|cause| Error::Listen {
                        place: endpoint.to_string(),
                        cause,
                    })?,
                );
            }
        }
        Ok(endpoints)
    }

    async fn stop_unused_listeners(&mut self) {
        let is_used = |endpoint: &Endpoint| {
            self.shared
                .offers
                .lock()
                .unwrap()
                .values()
                .any(|offer| offer.endpoints.contains(endpoint))
        };
        for (_, listener) in self
            .listeners
            .extract_if(.., |endpoint, _| !is_used(endpoint))
            .collect::<Vec<_>>()
        {
            listener.stop().await;
        }
    }

    /// Returns when its sessions have drained and let go of the device.
    pub async fn delete_export(&mut self, id: &str) -> Result<(), Error> {
        let offer = self
            .shared
            .offers
            .lock()
            .unwrap()
            .remove(id)
            .ok_or_else(|| Error::NoSuchExport(id.into()))?;
        offer.sessions.stop().await;
        self.stop_unused_listeners().await;
        Ok(())
    }

    pub fn exports(&self) -> Vec<ExportStatus> {
        let status = |Offer { export, .. }: &Offer<D>| ExportStatus {
            config: export.config.clone(),
            block_size: export.device.info().block_bytes,
            num_blocks: export.device.info().blocks,
            counts: export.counts.total(),
        };
        self.shared.offers.lock().unwrap().values().map(status).collect()
    }

    pub fn sessions(&self) -> Vec<SessionStatus> {
        self.shared.sessions.lock().unwrap().values().cloned().collect()
    }

    /// Returns when it has drained. Its client may connect again.
    pub async fn end_session(&self, id: u64) -> Result<(), Error> {
        let ending = self
            .shared
            .endings
            .lock()
            .unwrap()
            .remove(&id)
            .ok_or(Error::NoSuchSession(id))?;
        ending.stop().await;
        Ok(())
    }

    pub async fn stop(mut self) {
        for ExportStatus { config, .. } in self.exports() {
            self.delete_export(&config.id).await.expect("it was just listed");
        }
        // Devices have let go of all client memory once the helper has caught up.
        self.shared.mappings.helper.run(|| ()).await;
    }
}
