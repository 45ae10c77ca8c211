//! The exports and their sockets.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, Helper, Remote, Stop, StopToken};

use crate::admission::Admission;
use crate::buffers::Mappings;
use crate::export::{Export, SharedCounts};
use crate::listener::Listener;
use crate::transfer::BOUNCE_BUFFER_BYTES;
use crate::{ExportConfig, ExportStatus, SessionStatus};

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
    #[error(
        "bdev {name:?} has blocks of {block_bytes} bytes; an export needs a power of two up to {BOUNCE_BUFFER_BYTES}"
    )]
    BlockSize { name: String, block_bytes: u32 },
    #[error("cannot listen on {path:?}: {cause}")]
    Listen { path: PathBuf, cause: io::Error },
}

pub(crate) struct Offer<D> {
    pub export: Arc<Export<D>>,
    /// The socket's path without links or dots, so that two spellings of it are one socket.
    pub socket: PathBuf,
    pub sessions: Stop,
}

/// What sessions on all threads share. None of it is touched per I/O.
pub(crate) struct Shared<D> {
    pub offers: Mutex<BTreeMap<String, Offer<D>>>,
    pub sessions: Mutex<BTreeMap<u64, SessionStatus>>,
    pub connections: AtomicUsize,
    pub admission: Admission,
    pub mappings: Arc<Mappings>,
    /// Reading another process's maps can block.
    pub prover: Helper,
    workers: Vec<Remote>,
    next_worker: AtomicUsize,
}

impl<D> Shared<D> {
    pub fn next_worker(&self) -> &Remote {
        &self.workers[self.next_worker.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }

    pub fn find(&self, socket: &PathBuf, id: &str) -> Option<(Arc<Export<D>>, StopToken)> {
        let offers = self.offers.lock().unwrap();
        offers
            .get(id)
            .filter(|offer| offer.socket == *socket)
            .map(|offer| (offer.export.clone(), offer.sessions.token()))
    }
}

/// Lives on one thread with an executor, where it accepts connections and deals them out to the workers.
pub struct Server<D> {
    shared: Arc<Shared<D>>,
    listeners: BTreeMap<PathBuf, Listener>,
}

impl<D: Device> Server<D> {
    pub fn new(workers: Vec<Remote>) -> io::Result<Self> {
        assert!(!workers.is_empty());
        crate::install_sigbus_handler();
        let shared = Shared {
            offers: Mutex::default(),
            sessions: Mutex::default(),
            connections: AtomicUsize::new(0),
            admission: Admission::default(),
            mappings: Arc::default(),
            prover: Helper::new("gusli-prover")?,
            workers,
            next_worker: AtomicUsize::new(0),
        };
        Ok(Self { shared: Arc::new(shared), listeners: BTreeMap::new() })
    }

    pub fn create_export(&mut self, config: ExportConfig, device: D) -> Result<(), Error> {
        let info = device.info();
        if !(1..=ID_BYTES_MAX).contains(&config.id.len()) || !config.id.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::BadId(config.id));
        } else if config.cookie.as_deref() == Some("") {
            return Err(Error::EmptyCookie);
        } else if self.shared.offers.lock().unwrap().contains_key(&config.id) {
            return Err(Error::Exists(config.id));
        } else if !BOUNCE_BUFFER_BYTES.is_multiple_of(info.block_bytes as usize) {
            return Err(Error::BlockSize { name: info.name.clone(), block_bytes: info.block_bytes });
        }

        let failed = |cause| Error::Listen { path: config.socket.clone(), cause };
        let socket = crate::listener::canonical(&config.socket).map_err(failed)?;
        if !self.listeners.contains_key(&socket) {
            self.listeners
                .insert(socket.clone(), Listener::start(&config.socket, &socket, self.shared.clone()).map_err(failed)?);
            if socket.as_os_str().len() > STOCK_PATH_BYTES_MAX {
                log::warn!(
                    "NVIDIA's Gusli client takes socket paths of up to {STOCK_PATH_BYTES_MAX} characters, and {socket:?} is longer"
                );
            }
        }
        log::info!("Gusli export {:?} serves bdev {:?} on {socket:?}", config.id, info.name);
        let export = Arc::new(Export { config, device, counts: SharedCounts::default() });
        self.shared
            .offers
            .lock()
            .unwrap()
            .insert(export.config.id.clone(), Offer { export, socket, sessions: Stop::default() });
        Ok(())
    }

    /// Returns when its sessions have drained and let go of the device.
    pub async fn delete_export(&mut self, id: &str) -> Result<(), Error> {
        let offer = self.shared.offers.lock().unwrap().remove(id).ok_or_else(|| Error::NoSuchExport(id.into()))?;
        offer.sessions.stop().await;
        let is_last = self.shared.offers.lock().unwrap().values().all(|other| other.socket != offer.socket);
        if is_last && let Some(listener) = self.listeners.remove(&offer.socket) {
            listener.stop().await;
        }
        Ok(())
    }

    pub fn exports(&self) -> Vec<ExportStatus> {
        let status = |Offer { export, .. }: &Offer<D>| ExportStatus {
            config: export.config.clone(),
            block_size: export.device.info().block_bytes,
            num_blocks: export.device.info().blocks,
            counts: export.counts.get(),
        };
        self.shared.offers.lock().unwrap().values().map(status).collect()
    }

    pub fn sessions(&self) -> Vec<SessionStatus> {
        self.shared.sessions.lock().unwrap().values().cloned().collect()
    }

    pub async fn stop(mut self) {
        for ExportStatus { config, .. } in self.exports() {
            self.delete_export(&config.id).await.expect("it was just listed");
        }
    }
}
