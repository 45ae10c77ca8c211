//! Opening a store, mounting it anew, growing it and closing it.
//!
//! Invariants:
//! - The tenure begins before the first mount and ends after the last, so nobody else owns the store between mounts.
//! - There is one mount at most: the old mount is closed before the next is opened.
//! - Between two calls one watch runs, and it knows the current mount and all of the devices.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kantele_runtime::{Device, Durability, Stop, spawn};
use kantele_store::{
    Applicant, Error as StoreError, Lease, Lock, OpenError, Options as MountOptions, Process, Store, Succession, Tenure,
};

use super::mount_options;
use super::mounted::Mounted;
use super::scrub::{ScrubStatus, Scrubber};
use super::status::{StoreStatus, risks_of};
use super::steady_clock::SteadyClock;
use super::watch::{RemountPause, Watch, is_halted};
use crate::config::StoreConfig;
use crate::control::error::Error;
use crate::state::{GatewayState, Role};

/// What an open store needs from the program that it runs in.
pub struct Host {
    /// How this process is named to those whom it keeps out of the store.
    pub process: Process,
    /// Keeps other processes on this machine out of the store.
    pub lock: Lock,
    /// A value that is the same for all processes that `lock` keeps apart.
    pub lock_scope: Option<[u8; 24]>,
    /// Called when the store has been taken away, or needs a new mount that is likely to work.
    pub on_trouble: Rc<dyn Fn()>,
}

/// The right by which a store is opened.
pub struct Claim {
    /// It holds unless the config asks for a takeover.
    pub succession: Succession,
    /// Whether the right still holds.
    pub is_entitled: Box<dyn Fn() -> bool>,
}

impl Claim {
    /// An operator's call, which does not run out.
    pub fn of_operator() -> Self {
        Self {
            succession: Succession::IfSilent,
            is_entitled: Box::new(|| true),
        }
    }
}

/// A store that this process owns. It is mounted, unless a device has failed.
pub struct OpenStore<D: Device> {
    state: Arc<GatewayState<D>>,
    role: Role,
    /// The parameters that the store was opened with, and the bdevs that have joined it since.
    config: StoreConfig,
    /// The limit on the index's RAM, for every mount. A default is kept out of `config`, so that it is not saved.
    index_limit_bytes: u64,
    /// In the store's own order, from the first mount on.
    devices: Vec<D>,
    tenure: Tenure<D>,
    /// The current mount, or why there is none.
    mounted: Result<Mounted<D>, String>,
    /// When the last mount was tried.
    mounted_at: Instant,
    remount_pause: RemountPause,
    /// The clock for the expiry of uploads. What it has seen of the wall clock outlasts a mount.
    clock: SteadyClock,
    watch: Stop,
    on_trouble: Rc<dyn Fn()>,
}

impl<D: Device> OpenStore<D> {
    /// Takes ownership of the store on the devices, mounts it, and lets requests find it.
    pub async fn open(
        state: Arc<GatewayState<D>>,
        role: Role,
        config: StoreConfig,
        devices: Vec<D>,
        host: Host,
        claim: Claim,
    ) -> Result<Self, Error> {
        let index_limit_bytes = mount_options::index_limit_bytes(&config, &state)?;
        let options = mount_options::for_open(&config, index_limit_bytes)?;
        let applicant = Applicant {
            process: host.process,
            token: mount_options::random_id()?,
            lock: host.lock,
            lock_scope: host.lock_scope,
            succession: if config.takeover {
                Succession::Takeover
            } else {
                claim.succession
            },
            is_entitled: claim.is_entitled,
        };
        let tenure = Tenure::begin(&devices, &options, applicant).await?;
        let mut store = Self {
            state,
            role,
            config,
            index_limit_bytes,
            devices,
            tenure,
            mounted: Err("it has not been mounted yet".into()),
            mounted_at: Instant::now(),
            remount_pause: RemountPause::MIN,
            clock: SteadyClock::new(),
            watch: Stop::default(),
            on_trouble: host.on_trouble,
        };
        if let Err(error) = store.mount(options).await {
            store.close().await;
            return Err(error);
        }
        store.start_watch();
        Ok(store)
    }

    /// Closes the current mount, and opens a new one. If that fails, the watch asks for another try later.
    pub async fn remount(&mut self) {
        let served_for = match self.mounted {
            Ok(_) => self.mounted_at.elapsed(),
            Err(_) => Duration::ZERO,
        };
        self.remount_pause = self.remount_pause.next(served_for);
        log::info!("opening the store anew, to take writes again");
        self.unmount("its bdevs have failed").await;
        if let Err(error) = self.mount_again().await {
            log::error!("the store could not be opened anew, which will be tried again: {error}");
            self.mounted = Err(error.to_string());
        }
        self.mounted_at = Instant::now();
        self.start_watch();
    }

    /// Formats a blank device, and makes it part of the store.
    pub async fn grow(&mut self, device: D, allow_unsafe_mirror: bool) -> Result<(), Error> {
        if let Some(mirror) = device.forgetful_mirror()
            && !allow_unsafe_mirror
        {
            return Err(OpenError::ForgetfulMirror(mirror.into()).into());
        }
        let store = self.store()?.clone();
        let joining = store.add_device(device.clone());
        self.tenure.extend(&device, joining).await?;

        let name = device.info().name.clone();
        log::info!("bdev {name:?} has joined the store, which needs it in bdev_names from now on");
        for warning in risks_of(&device, &self.tenure) {
            log::warn!("{warning}");
        }
        self.config.bdev_names.push(name);
        self.devices.push(device);
        // The old watch would not probe the new device.
        self.stop_watch().await;
        self.start_watch();
        Ok(())
    }

    /// Closes the mount, and gives up the ownership of the store.
    pub async fn close(mut self) {
        self.unmount("it is closing").await;
        self.tenure.end().await;
    }

    async fn mount(&mut self, options: MountOptions) -> Result<(), Error> {
        assert!(self.mounted.is_err(), "there is one mount at most");
        let options = options.within(&self.tenure);
        let mut mounted = Mounted::open(self.state.clone(), self.role.clone(), &self.devices, options).await?;
        self.devices = mounted.store.devices();
        if let Err(error) = self.put_into_service(&mut mounted).await {
            mounted.close().await;
            return Err(error);
        }
        self.mounted = Ok(mounted);
        self.status()?.log_opening();
        Ok(())
    }

    async fn mount_again(&mut self) -> Result<(), Error> {
        let options = mount_options::for_remount(&self.config, self.index_limit_bytes)?;
        self.mount(options).await
    }

    /// A store that this mount has formatted can only now be claimed, and must be claimed before any request sees it.
    async fn put_into_service(&mut self, mounted: &mut Mounted<D>) -> Result<(), Error> {
        self.tenure.start(&self.devices[0]).await?;
        mounted.serve(self.clock.clone()).await
    }

    /// Until the next mount, management calls that need one fail with `reason`.
    async fn unmount(&mut self, reason: &str) {
        self.stop_watch().await;
        let previous = std::mem::replace(&mut self.mounted, Err(reason.into()));
        if let Ok(mounted) = previous {
            mounted.close().await;
        }
    }

    fn start_watch(&self) {
        let watch = Watch {
            store: self.store().ok().cloned(),
            devices: self.devices.clone(),
            lease: self.tenure.lease().clone(),
            pause: self.remount_pause,
        };
        let token = self.watch.token();
        let on_trouble = self.on_trouble.clone();
        let watching = async move {
            let found_trouble = token.or_stop(watch.until_trouble()).await.is_some();
            if found_trouble {
                on_trouble();
            }
        };
        spawn(watching).detach();
    }

    async fn stop_watch(&mut self) {
        std::mem::take(&mut self.watch).stop().await;
    }

    /// Says who has taken the store away, if anyone has.
    pub fn displacement(&self) -> Option<StoreError> {
        self.tenure.lease().displacement()
    }

    /// Whether the store has halted, or its last mount has failed.
    pub fn needs_remount(&self) -> bool {
        match &self.mounted {
            Ok(mounted) => is_halted(&mounted.store),
            Err(_) => true,
        }
    }

    /// The store of the current mount.
    pub fn store(&self) -> Result<&Store<D>, Error> {
        Ok(&self.mounted()?.store)
    }

    pub fn scrub_status(&self) -> Result<ScrubStatus, Error> {
        Ok(self.mounted()?.scrubber.status())
    }

    fn mounted(&self) -> Result<&Mounted<D>, Error> {
        self.mounted.as_ref().map_err(|cause| Error::Remounting(cause.clone()))
    }

    /// Starts reading every object in the background, to find damage.
    pub fn start_scrub(&mut self) -> Result<(), Error> {
        let state = self.state.clone();
        let role = self.role.clone();
        self.scrubber()?.start(&state, role)
    }

    /// Stops the scrub, if one is running. Its report stays.
    pub async fn stop_scrub(&mut self) -> Result<(), Error> {
        self.scrubber()?.stop().await;
        Ok(())
    }

    fn scrubber(&mut self) -> Result<&mut Scrubber, Error> {
        match &mut self.mounted {
            Ok(mounted) => Ok(&mut mounted.scrubber),
            Err(cause) => Err(Error::Remounting(cause.clone())),
        }
    }

    /// The lease within which this process may use the store's devices.
    pub fn lease(&self) -> &Arc<Lease> {
        self.tenure.lease()
    }

    /// Whether every device would shut this process out for good, if another took the store.
    pub fn is_fenced(&self) -> bool {
        self.tenure.unfenced(&self.devices).is_none()
    }

    pub fn status(&self) -> Result<StoreStatus, Error> {
        let store = self.store()?;
        Ok(StoreStatus::of(
            store,
            &self.devices,
            &self.tenure,
            self.index_limit_bytes,
        ))
    }

    /// The config that opens this store at the next start.
    pub fn config(&self) -> StoreConfig {
        let is_memory = |device: &D| device.info().durability == Durability::Volatile;
        StoreConfig {
            // Only memory is blank again at the next start. Any other bdev that is blank then is the wrong one.
            create_if_blank: self.config.create_if_blank && self.devices.iter().all(is_memory),
            // A takeover is meant for once.
            takeover: false,
            ..self.config.clone()
        }
    }
}
