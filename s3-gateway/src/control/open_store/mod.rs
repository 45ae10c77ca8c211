//! A store from `s3_open_store` to its close. It stays owned throughout, and is mounted anew after a device's failure.

mod expiry;
mod mounted;
mod scrub;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, Durability, Fencing, Stop, sleep, spawn};
use kantele_store::{Applicant, Error as StoreError, Lease, Lock, Mode, Options, Process, Store, Tenure};
use serde::Serialize;

use crate::context::Shared;
use crate::{Error, StoreConfig};
use expiry::SteadyClock;
use mounted::Mounted;
pub use scrub::{ScrubStatus, Scrubber};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// Between two mounts. Reads fail during each, so the pause doubles while the store keeps halting.
const REMOUNT_PAUSE_MIN: Duration = Duration::from_secs(1);
const REMOUNT_PAUSE_MAX: Duration = Duration::from_secs(16);

#[derive(Serialize)]
pub struct StoreStatus {
    pub id: String,
    /// In the store's own order.
    pub bdev_names: Vec<String>,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub objects: u64,
    pub writable: bool,
    /// Why it is not writable, what a salvage passed over, and what is amiss with its bdevs.
    pub warnings: Vec<String>,
}

/// What an open store needs from the program that it runs in.
pub struct Host {
    pub process: Process,
    pub lock: Lock,
    /// The same for all processes that `lock` keeps apart.
    pub lock_scope: Option<[u8; 24]>,
    /// Called when the store has been taken away, or needs a new mount that is likely to work.
    pub on_trouble: Rc<dyn Fn()>,
}

pub struct OpenStore<D: Device> {
    shared: Arc<Shared<D>>,
    config: StoreConfig,
    devices: Vec<D>,
    tenure: Tenure<D>,
    /// Or why the last mount failed.
    mounted: Result<Mounted<D>, String>,
    mounted_at: Instant,
    remount_pause: Duration,
    clock: SteadyClock,
    watch: Stop,
    on_trouble: Rc<dyn Fn()>,
}

fn random_id() -> Result<[u8; 16], Error> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(Error::Random)?;
    Ok(id)
}

fn mode_of(config: &StoreConfig) -> Result<Mode, Error> {
    match config {
        StoreConfig {
            salvage: true,
            create_if_blank: true,
            ..
        } => Err(Error::BadOption(
            "salvage writes nothing, so it cannot go with create_if_blank",
        )),
        StoreConfig {
            salvage: true,
            takeover: true,
            ..
        } => Err(Error::BadOption(
            "salvage writes nothing, so it cannot go with takeover",
        )),
        StoreConfig { salvage: true, .. } => Ok(Mode::Salvage),
        StoreConfig {
            create_if_blank: true, ..
        } => Ok(Mode::CreateIfBlank),
        _ => Ok(Mode::Existing),
    }
}

fn options_of(config: &StoreConfig, mode: Mode) -> Result<Options, Error> {
    let mut options = Options::new(mode, random_id()?);
    options.entries_max = config.max_objects.unwrap_or(options.entries_max);
    options.allows_forgetful_mirror = config.allow_unsafe_mirror;
    Ok(options)
}

fn is_halted<D: Device>(store: &Store<D>) -> bool {
    matches!(store.status().refusal, Some(StoreError::Halted(_)))
}

/// Returns when the store has been taken away, or when it needs a new mount and its devices work.
async fn until_trouble<D: Device>(store: Option<Store<D>>, devices: Vec<D>, lease: Arc<Lease>, pause: Duration) {
    let mut next_probe = Instant::now() + pause;
    while lease.displacement().is_none() {
        sleep(WATCH_INTERVAL).await;
        if store.as_ref().is_none_or(is_halted) && Instant::now() >= next_probe {
            match kantele_store::probe(&devices, &lease).await {
                Ok(()) => return,
                // A mount makes room from the store's own free space, but that is no reason to try again and again.
                Err(kantele_store::OpenError::Store(cause)) if cause.is_host_full() && pause < REMOUNT_PAUSE_MAX => {
                    return;
                }
                Err(_) => next_probe = Instant::now() + REMOUNT_PAUSE_MIN,
            }
        }
    }
}

impl<D: Device> OpenStore<D> {
    pub async fn open(shared: Arc<Shared<D>>, config: StoreConfig, devices: Vec<D>, host: Host) -> Result<Self, Error> {
        let options = options_of(&config, mode_of(&config)?)?;
        let Host {
            process,
            lock,
            lock_scope,
            on_trouble,
        } = host;
        let applicant = Applicant {
            process,
            token: random_id()?,
            lock,
            lock_scope,
            takeover: config.takeover,
        };
        let tenure = Tenure::begin(&devices, &options, applicant).await?;
        let mut this = Self {
            shared,
            config,
            devices,
            tenure,
            mounted: Err(String::new()),
            mounted_at: Instant::now(),
            remount_pause: REMOUNT_PAUSE_MIN,
            clock: SteadyClock::new(),
            watch: Stop::default(),
            on_trouble,
        };
        if let Err(error) = this.mount(options).await {
            this.close().await;
            return Err(error);
        }
        this.start_watch();
        Ok(this)
    }

    async fn mount(&mut self, options: Options) -> Result<(), Error> {
        let mut mounted = Mounted::open(self.shared.clone(), &self.devices, options.within(&self.tenure)).await?;
        self.devices = mounted.store.devices();
        let served = async {
            self.tenure.start(&self.devices[0]).await?;
            mounted.serve(self.clock.clone()).await
        };
        if let Err(error) = served.await {
            mounted.close().await;
            return Err(error);
        }
        self.mounted = Ok(mounted);
        let StoreStatus {
            bdev_names,
            objects,
            free_bytes,
            warnings,
            ..
        } = self.status()?;
        log::info!(
            "the store on {bdev_names:?} is open: {objects} objects, {} MiB free",
            free_bytes >> 20
        );
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(())
    }

    async fn unmount(&mut self, reason: &str) {
        std::mem::take(&mut self.watch).stop().await;
        if let Ok(mounted) = std::mem::replace(&mut self.mounted, Err(reason.into())) {
            mounted.close().await;
        }
    }

    fn start_watch(&self) {
        let store = self.mounted.as_ref().ok().map(|mounted| mounted.store.clone());
        let trouble = until_trouble(
            store,
            self.devices.clone(),
            self.tenure.lease().clone(),
            self.remount_pause,
        );
        let (token, on_trouble) = (self.watch.token(), self.on_trouble.clone());
        spawn(async move { token.or_stop(trouble).await.map(|()| on_trouble()) }).detach();
    }

    pub fn displacement(&self) -> Option<StoreError> {
        self.tenure.lease().displacement()
    }

    pub fn needs_remount(&self) -> bool {
        self.mounted.as_ref().map_or(true, |mounted| is_halted(&mounted.store))
    }

    /// If it fails, it is tried again later.
    pub async fn remount(&mut self) {
        let has_lasted = self.mounted.is_ok() && self.mounted_at.elapsed() > 2 * REMOUNT_PAUSE_MAX;
        self.remount_pause = if has_lasted {
            REMOUNT_PAUSE_MIN
        } else {
            REMOUNT_PAUSE_MAX.min(2 * self.remount_pause)
        };
        log::info!("opening the store anew, to take writes again");
        self.unmount("its bdevs have failed").await;
        let mounted = async {
            let mut options = options_of(&self.config, Mode::Existing)?;
            options.may_open_halted = true;
            self.mount(options).await
        };
        if let Err(error) = mounted.await {
            log::error!("the store could not be opened anew, which will be tried again: {error}");
            self.mounted = Err(error.to_string());
        }
        self.mounted_at = Instant::now();
        self.start_watch();
    }

    pub async fn close(mut self) {
        self.unmount("it is closing").await;
        self.tenure.end().await;
    }

    pub fn store(&self) -> Result<&Store<D>, Error> {
        self.mounted
            .as_ref()
            .map(|mounted| &mounted.store)
            .map_err(|cause| Error::Remounting(cause.clone()))
    }

    pub fn scrubber(&mut self) -> Result<&mut Scrubber, Error> {
        self.mounted
            .as_mut()
            .map(|mounted| &mut mounted.scrubber)
            .map_err(|cause| Error::Remounting(cause.clone()))
    }

    /// What opens the store at the next start. A takeover is for once.
    pub fn config(&self) -> StoreConfig {
        // Only memory is blank again then. Any other bdev that is blank is the wrong one.
        let is_memory = self
            .devices
            .iter()
            .all(|device| device.info().durability == Durability::Volatile);
        let create_if_blank = self.config.create_if_blank && is_memory;
        StoreConfig {
            create_if_blank,
            takeover: false,
            ..self.config.clone()
        }
    }

    fn warnings_about(&self, device: &D) -> Vec<String> {
        let name = &device.info().name;
        let doubt = match device.info().durability {
            Durability::Flushed => None,
            Durability::Unproven(reason) => Some(reason),
            Durability::Volatile => Some("it is memory, and is lost when the target stops"),
        };
        let mut warnings = Vec::from_iter(doubt.map(|why| format!("bdev {name:?} cannot promise durability: {why}")));
        if let Some(mirror) = device.forgetful_mirror() {
            warnings.push(format!(
                "raid1 {mirror:?} has no superblock, so it takes back a leg that has missed writes"
            ));
        }
        if let Some(mirror) = device.degraded_mirror() {
            warnings.push(format!(
                "raid1 {mirror:?} is short of a leg, until one has been added and rebuilt"
            ));
        }
        if self.tenure.fencing(device) == Some(Fencing::UntilItRestarts) {
            let remedy = "set ptpl_file there, on a bdev with a fixed uuid";
            warnings.push(format!(
                "bdev {name:?} loses its reservation when its storage restarts; {remedy}"
            ));
        }
        warnings
    }

    pub fn status(&self) -> Result<StoreStatus, Error> {
        let status = self.store()?.status();
        let mut warnings = Vec::from_iter(status.refusal.as_ref().map(ToString::to_string));
        let stalled: Vec<_> = self.devices.iter().filter(|device| device.is_stalled()).collect();
        warnings.extend(
            stalled
                .iter()
                .map(|device| format!("bdev {:?} does not answer", device.info().name)),
        );
        warnings.extend(
            status
                .losses
                .iter()
                .map(|loss| format!("the salvage passed over damage: {loss}")),
        );
        warnings.extend(self.devices.iter().flat_map(|device| self.warnings_about(device)));
        Ok(StoreStatus {
            id: hex::encode(status.id),
            bdev_names: self.devices.iter().map(|device| device.info().name.clone()).collect(),
            capacity_bytes: status.capacity_bytes,
            free_bytes: status.free_bytes,
            objects: status.objects,
            writable: status.refusal.is_none() && stalled.is_empty(),
            warnings,
        })
    }

    pub async fn grow(&mut self, device: D, allow_unsafe_mirror: bool) -> Result<(), Error> {
        if let Some(mirror) = device.forgetful_mirror().filter(|_| !allow_unsafe_mirror) {
            return Err(kantele_store::OpenError::ForgetfulMirror(mirror.into()).into());
        }
        let store = self.store()?.clone();
        self.tenure.extend(&device, store.add_device(device.clone())).await?;
        let name = device.info().name.clone();
        log::info!("bdev {name:?} has joined the store, which needs it in bdev_names from now on");
        self.warnings_about(&device)
            .iter()
            .for_each(|warning| log::warn!("{warning}"));
        self.config.bdev_names.push(name);
        self.devices.push(device);
        std::mem::take(&mut self.watch).stop().await;
        self.start_watch();
        Ok(())
    }
}
