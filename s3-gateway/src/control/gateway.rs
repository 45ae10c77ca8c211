//! Managing the gateway. It lives on one thread, which also accepts connections and commits to the store.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use kantele_rdma::shared;
use kantele_runtime::{BufferPool, Device, OutOfMemory, Remote, Task, sleep, spawn, unix_socket};

use crate::access_log::AccessLog;
use crate::context::{Settings, Shard, Shared};
use crate::control::open_store::{Host, OpenStore};
use crate::http::{Listener, TlsError};
use crate::protocol::auth::UserError;
use crate::{
    DeviceConfig, Grant, ListenerConfig, Options, OptionsChange, PinnedObject, ScrubStatus, ShmListenerConfig, Stats,
    StoreConfig, StoreStatus, UserConfig,
};

/// Each worker's I/O buffers, which the bdevs and the NICs share.
const BUFFER_BYTES: usize = 256 << 10;
const BUFFERS_PER_WORKER: usize = 256;
const RDMA_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a store is already open; close it first")]
    StoreOpen,
    #[error("no store is open")]
    NoStore,
    #[error("no store is open: {0}")]
    StoreOutage(String),
    #[error("the store will be opened anew when its bdevs work: {0}")]
    Remounting(String),
    #[error("there is no object {key:?} in a bucket {bucket:?}")]
    NoSuchObject { bucket: String, key: String },
    #[error("a scrub is already running")]
    ScrubRunning,
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    #[error("there is no listener on {0}")]
    NoSuchListener(SocketAddr),
    #[error("cannot listen on {0:?}: {1}")]
    ListenForMemory(PathBuf, std::io::Error),
    #[error("there is no listener on {0:?}")]
    NoSuchShmListener(PathBuf),
    #[error("RDMA device {0:?} has already been added")]
    RdmaDeviceExists(String),
    #[error("RDMA device {0:?} has not been added")]
    NoSuchRdmaDevice(String),
    #[error("{0}")]
    BadOption(&'static str),
    #[error("cannot open the access log {0:?}: {1}")]
    AccessLog(String, std::io::Error),
    #[error("cannot get random bytes: {0}")]
    Random(getrandom::Error),
    #[error(transparent)]
    Open(#[from] kantele_store::OpenError),
    #[error(transparent)]
    Store(#[from] kantele_store::Error),
    #[error(transparent)]
    User(#[from] UserError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Rdma(#[from] kantele_rdma::Error),
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
}

pub struct Gateway<D: Device> {
    shared: Arc<Shared<D>>,
    listeners: Vec<Listener>,
    shm_listeners: Vec<shared::Listener>,
    store: Option<OpenStore<D>>,
    rdma_sweeper: Task<()>,
}

impl<D: Device> Gateway<D> {
    pub fn new(workers: Vec<Remote>) -> Self {
        assert!(!workers.is_empty());
        let (settings, budget, strangers, shards, rdma) = Default::default();
        let next_request_id = AtomicU64::new(crate::protocol::time::now_ms() << 20);
        let shared = Arc::new(Shared {
            settings,
            budget,
            strangers,
            workers,
            shards,
            rdma,
            next_request_id,
        });
        let swept = shared.clone();
        let rdma_sweeper = spawn(async move {
            loop {
                sleep(RDMA_SWEEP_INTERVAL).await;
                swept.rdma.sweep();
            }
        });
        let this = Self {
            shared,
            listeners: Vec::new(),
            shm_listeners: Vec::new(),
            store: None,
            rdma_sweeper,
        };
        this.set_options(OptionsChange::default())
            .expect("the defaults are valid");
        this
    }

    /// A target that serves no S3 allocates no buffers for it.
    async fn start_shards(&self) -> Result<(), OutOfMemory> {
        let start = |worker: &Remote| {
            let shared = self.shared.clone();
            worker.run(async move || {
                if shared.shards.get().is_none() {
                    let pool = BufferPool::new(D::allocate(BUFFERS_PER_WORKER * BUFFER_BYTES)?, BUFFER_BYTES);
                    shared.shards.set(Rc::new(Shard {
                        rdma: kantele_rdma::Shard::new(pool.clone(), &shared.rdma),
                        pool,
                        store: None.into(),
                        stats: Default::default(),
                    }));
                }
                Ok(())
            })
        };
        try_join_all(self.shared.workers.iter().map(start)).await.map(drop)
    }

    fn change_settings<E>(&self, change: impl FnOnce(&mut Settings) -> Result<(), E>) -> Result<(), Error>
    where
        Error: From<E>,
    {
        let mut settings = Settings::clone(&self.shared.settings());
        change(&mut settings)?;
        self.shared
            .budget
            .set_limit((settings.options.connection_memory_mib as usize) << 20);
        *self.shared.settings.write().unwrap() = Arc::new(settings);
        Ok(())
    }

    pub fn options(&self) -> Options {
        self.shared.settings().options.clone()
    }

    pub fn set_options(&self, change: OptionsChange) -> Result<(), Error> {
        let new_log = change.access_log.clone();
        let mut options = self.options().changed(change);
        options.domain.make_ascii_lowercase();
        let is_name = |text: &str| {
            text.len() <= 253
                && text
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        let rules = [
            (
                is_name(&options.domain) && !options.domain.starts_with('.'),
                "domain must be a host name, without a scheme or a port",
            ),
            (
                is_name(&options.region),
                "region may have letters, digits, hyphens, underscores and dots",
            ),
            (
                options.connection_memory_mib >= 16,
                "connection_memory_mib must be at least 16",
            ),
            (
                options.idle_timeout_seconds >= 1,
                "idle_timeout_seconds must be at least 1",
            ),
            (
                options.upload_expiry_seconds >= 1,
                "upload_expiry_seconds must be at least 1",
            ),
        ];
        rules
            .into_iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(()), |(_, rule)| Err(Error::BadOption(rule)))?;
        self.change_settings(|settings| {
            if let Some(path) = new_log {
                settings.access_log = (!path.is_empty())
                    .then(|| AccessLog::open(&path))
                    .transpose()
                    .map_err(|cause| Error::AccessLog(path, cause))?;
            }
            settings.options = options;
            Ok::<_, Error>(())
        })
    }

    pub async fn stats(&self) -> Stats {
        let of_shards = self
            .shared
            .on_each_shard(async |shard| shard.stats.borrow().clone())
            .await;
        let of_devices = Stats {
            rdma_devices: self.shared.rdma.statuses(),
            ..Stats::default()
        };
        of_shards.into_iter().fold(of_devices, Stats::plus)
    }

    pub fn users(&self) -> Vec<UserConfig> {
        self.shared.settings().users.configs()
    }

    pub fn add_user(&self, config: UserConfig) -> Result<(), Error> {
        self.change_settings(|settings| settings.users.add(config))
    }

    pub fn remove_user(&self, name: &str) -> Result<(), Error> {
        self.change_settings(|settings| settings.users.remove(name))
    }

    pub fn grants(&self) -> Vec<Grant> {
        self.shared.settings().users.grants()
    }

    pub fn add_grant(&self, grant: Grant) -> Result<(), Error> {
        self.change_settings(|settings| settings.users.grant(grant))
    }

    pub fn remove_grant(&self, bucket: &str, user: &str) -> Result<(), Error> {
        self.change_settings(|settings| settings.users.revoke(bucket, user))
    }

    pub fn listeners(&self) -> Vec<ListenerConfig> {
        self.listeners.iter().map(|listener| listener.config.clone()).collect()
    }

    pub async fn add_listener(&mut self, config: ListenerConfig) -> Result<(), Error> {
        self.start_shards().await?;
        self.listeners.push(Listener::start(config, self.shared.clone())?);
        Ok(())
    }

    pub async fn remove_listener(&mut self, address: SocketAddr) -> Result<(), Error> {
        let index = self
            .listeners
            .iter()
            .position(|listener| listener.config.address == address);
        self.listeners
            .remove(index.ok_or(Error::NoSuchListener(address))?)
            .stop()
            .await;
        Ok(())
    }

    pub fn reload_tls(&self) -> Result<(), Error> {
        self.listeners.iter().try_for_each(Listener::reload_tls)
    }

    pub fn shm_listeners(&self) -> Vec<ShmListenerConfig> {
        self.shm_listeners
            .iter()
            .map(|listener| listener.config.clone())
            .collect()
    }

    pub fn add_shm_listener(&mut self, config: ShmListenerConfig) -> Result<(), Error> {
        let (path, started) = (
            config.socket.clone(),
            shared::Listener::start(config, &self.shared.rdma),
        );
        self.shm_listeners
            .push(started.map_err(|cause| Error::ListenForMemory(path, cause))?);
        Ok(())
    }

    pub async fn remove_shm_listener(&mut self, socket: &Path) -> Result<(), Error> {
        let path = unix_socket::canonical(socket).unwrap_or(socket.into());
        let index = self.shm_listeners.iter().position(|listener| listener.path == path);
        self.shm_listeners
            .remove(index.ok_or(Error::NoSuchShmListener(path))?)
            .stop()
            .await;
        Ok(())
    }

    pub fn rdma_devices(&self) -> Vec<DeviceConfig> {
        self.shared.rdma.devices()
    }

    pub async fn add_rdma_device(&mut self, config: DeviceConfig) -> Result<(), Error> {
        let name = config.device.clone();
        if self.rdma_devices().iter().any(|other| other.device == name) {
            return Err(Error::RdmaDeviceExists(name));
        }
        self.start_shards().await?;
        self.shared.rdma.add(config).await?;
        let registered = self.follow_rdma_devices().await;
        if registered.is_err() {
            self.remove_rdma_device(&name).await?;
        }
        registered
    }

    pub async fn remove_rdma_device(&mut self, name: &str) -> Result<(), Error> {
        if self.shared.rdma.remove(name) {
            self.follow_rdma_devices().await
        } else {
            Err(Error::NoSuchRdmaDevice(name.into()))
        }
    }

    async fn follow_rdma_devices(&self) -> Result<(), Error> {
        let shared = self.shared.clone();
        Ok(self
            .shared
            .on_each_shard(async move |shard| shard.rdma.follow(&shared.rdma))
            .await
            .into_iter()
            .collect::<Result<_, _>>()?)
    }

    fn note_outage(&self, cause: Option<String>) {
        let note = |settings: &mut Settings| {
            settings.store_outage = cause;
            Ok::<_, Error>(())
        };
        self.change_settings(note).expect("it cannot fail");
    }

    fn no_store(&self) -> Error {
        self.shared
            .settings()
            .store_outage
            .clone()
            .map_or(Error::NoStore, Error::StoreOutage)
    }

    fn store(&self) -> Result<&OpenStore<D>, Error> {
        self.store.as_ref().ok_or_else(|| self.no_store())
    }

    fn store_mut(&mut self) -> Result<&mut OpenStore<D>, Error> {
        let no_store = self.no_store();
        self.store.as_mut().ok_or(no_store)
    }

    pub async fn open_store(&mut self, config: StoreConfig, devices: Vec<D>, host: Host) -> Result<(), Error> {
        if self.store.is_some() {
            return Err(Error::StoreOpen);
        }
        self.start_shards().await?;
        self.store = Some(OpenStore::open(self.shared.clone(), config, devices, host).await?);
        self.note_outage(None);
        Ok(())
    }

    /// Requests that are running fail. Returns when the devices have been let go, but for I/O that is overdue.
    pub async fn close_store(&mut self) -> Result<(), Error> {
        let store = self.store.take().ok_or(Error::NoStore)?;
        self.note_outage(store.displacement().map(|cause| cause.to_string()));
        store.close().await;
        Ok(())
    }

    /// Says who has taken the store away, if anyone has. It is then only good for closing.
    pub fn store_displacement(&self) -> Option<kantele_store::Error> {
        self.store.as_ref()?.displacement()
    }

    pub fn store_needs_remount(&self) -> bool {
        self.store.as_ref().is_some_and(OpenStore::needs_remount)
    }

    /// Requests that are running fail, and pins lapse.
    pub async fn remount_store(&mut self) -> Result<(), Error> {
        self.note_outage(Some("it is being opened anew, after the failure of a bdev".into()));
        self.store_mut()?.remount().await;
        Ok(())
    }

    pub fn store_config(&self) -> Option<StoreConfig> {
        self.store.as_ref().map(OpenStore::config)
    }

    pub fn store_status(&self) -> Result<StoreStatus, Error> {
        self.store()?.status()
    }

    pub async fn grow_store(&mut self, device: D, allow_unsafe_mirror: bool) -> Result<(), Error> {
        self.store_mut()?.grow(device, allow_unsafe_mirror).await
    }

    pub fn pin_object(&self, bucket: &str, key: &str) -> Result<PinnedObject<D>, Error> {
        PinnedObject::find(self.shared.clone(), self.store()?.store()?, bucket, key)
    }

    /// Moves a pin that has lapsed to the current mount. Returns false if its version is not in the store any more.
    pub fn renew_pin(&self, pinned: &PinnedObject<D>) -> Result<bool, Error> {
        Ok(pinned.renew(self.store()?.store()?))
    }

    pub fn start_scrub(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        self.store_mut()?.scrubber()?.start(&shared)
    }

    pub async fn stop_scrub(&mut self) -> Result<(), Error> {
        self.store_mut()?.scrubber()?.stop().await;
        Ok(())
    }

    pub fn scrub_status(&mut self) -> Result<ScrubStatus, Error> {
        Ok(self.store_mut()?.scrubber()?.status())
    }

    /// Lets running requests finish for a few seconds, and then closes everything.
    pub async fn stop(self) {
        join_all(self.listeners.into_iter().map(Listener::stop)).await;
        join_all(self.shm_listeners.into_iter().map(shared::Listener::stop)).await;
        if let Some(store) = self.store {
            store.close().await;
        }
        self.rdma_sweeper.cancel().await;
        if let Some(log) = &self.shared.settings().access_log {
            log.drain().await;
        }
        let shared = self.shared.clone();
        let end_shard = async move |shard: Rc<Shard<D>>| {
            shard.rdma.drain().await;
            shared.shards.take();
        };
        self.shared.on_each_shard(end_shard).await;
    }
}
