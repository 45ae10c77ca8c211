//! A store while it is open: its owner, each worker's way into it, and the chores that run beside requests.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kantele_runtime::{Device, Durability, Stop, Task, sleep, spawn, yield_now};
use kantele_store::{Lock, Mode, ScrubReport, Snapshot, Store};
use serde::Serialize;

use crate::context::Shared;
use crate::{Error, StoreConfig};

const EXPIRY_INTERVAL_MAX: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub struct StoreStatus {
    pub id: String,
    /// In the store's own order.
    pub bdev_names: Vec<String>,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub objects: u64,
    pub writable: bool,
    /// Why it is not writable, what a salvage passed over, and which bdevs cannot promise durability.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct DamagedObject {
    bucket: String,
    key: String,
    cause: String,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ScrubState {
    #[default]
    Idle,
    Running,
    Finished,
    Stopped,
}

#[derive(Serialize)]
pub struct ScrubStatus {
    state: ScrubState,
    objects_total: u64,
    objects_checked: u64,
    bytes_checked: u64,
    objects_damaged: u64,
    damaged: Vec<DamagedObject>,
}

#[derive(Default)]
struct Scrub {
    state: Mutex<ScrubState>,
    report: Mutex<ScrubReport>,
}

pub struct OpenStore<D: Device> {
    shared: Arc<Shared<D>>,
    config: StoreConfig,
    pub store: Store<D>,
    owner: Task<()>,
    expiry: Task<()>,
    scrub: Arc<Scrub>,
    scrubbing: Stop,
}

fn durability_warning<D: Device>(device: &D) -> Option<String> {
    let reason = match device.info().durability {
        Durability::Flushed => return None,
        Durability::Unproven(reason) => reason,
        Durability::Volatile => "it is memory, and is lost when the target stops",
    };
    Some(format!("bdev {:?} cannot promise durability: {reason}", device.info().name))
}

impl<D: Device> OpenStore<D> {
    pub async fn open(shared: Arc<Shared<D>>, config: StoreConfig, devices: Vec<D>, lock: Lock) -> Result<Self, Error> {
        let mode = match (config.salvage, config.create_if_blank) {
            (true, true) => {
                return Err(Error::BadOption("salvage writes nothing, so it cannot go with create_if_blank"));
            }
            (true, false) => Mode::Salvage,
            (false, true) => Mode::CreateIfBlank,
            (false, false) => Mode::Existing,
        };
        let mut options = kantele_store::Options::new(mode, [0; 16]);
        getrandom::fill(&mut options.random).map_err(Error::Random)?;
        (options.lock, options.entries_max) = (Some(lock), config.max_objects.unwrap_or(options.entries_max));
        let (store, owner) = Store::open(&devices, options).await?;
        drop(devices);

        let (owner, expiry) = (spawn(owner.run()), spawn(expire_uploads(shared.clone(), store.clone())));
        let this = Self {
            shared,
            config,
            store: store.clone(),
            owner,
            expiry,
            scrub: Arc::default(),
            scrubbing: Stop::default(),
        };
        let attached = this.shared.on_each_shard(async move |shard| {
            store.local(shard.pool.clone()).map(|local| drop(shard.store.replace(Some(local))))
        });
        if let Some(error) = attached.await.into_iter().find_map(Result::err) {
            this.close().await;
            return Err(error.into());
        }
        let status = this.status();
        log::info!(
            "the store on {:?} is open: {} objects, {} MiB free",
            status.bdev_names,
            status.objects,
            status.free_bytes >> 20
        );
        status.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(this)
    }

    pub async fn close(self) {
        self.scrubbing.stop().await;
        self.expiry.cancel().await;
        self.shared
            .on_each_shard(async |shard| {
                if let Some(local) = shard.store.take() {
                    local.close().await;
                }
            })
            .await;
        self.store.close();
        self.owner.await;
    }

    /// Only memory is blank again at the next start. Any other bdev that is blank then is the wrong one.
    pub fn config(&self) -> StoreConfig {
        let is_memory = self.store.devices().iter().all(|device| device.info().durability == Durability::Volatile);
        StoreConfig { create_if_blank: self.config.create_if_blank && is_memory, ..self.config.clone() }
    }

    pub fn status(&self) -> StoreStatus {
        let (status, devices) = (self.store.status(), self.store.devices());
        let losses = status.losses.iter().map(|loss| format!("the salvage passed over damage: {loss}"));
        StoreStatus {
            id: hex::encode(status.id),
            bdev_names: devices.iter().map(|device| device.info().name.clone()).collect(),
            capacity_bytes: status.capacity_bytes,
            free_bytes: status.free_bytes,
            objects: status.objects,
            writable: status.refusal.is_none(),
            warnings: status
                .refusal
                .iter()
                .map(ToString::to_string)
                .chain(losses)
                .chain(devices.iter().filter_map(durability_warning))
                .collect(),
        }
    }

    pub async fn grow(&mut self, device: D) -> Result<(), Error> {
        self.store.add_device(device.clone()).await?;
        log::info!("bdev {:?} has joined the store, which needs it in bdev_names from now on", device.info().name);
        durability_warning(&device).iter().for_each(|warning| log::warn!("{warning}"));
        self.config.bdev_names.push(device.info().name.clone());
        Ok(())
    }

    pub fn start_scrub(&mut self) -> Result<(), Error> {
        if *self.scrub.state.lock().unwrap() == ScrubState::Running {
            return Err(Error::ScrubRunning);
        }
        self.scrub = Arc::new(Scrub { state: ScrubState::Running.into(), report: Mutex::default() });
        let (shared, scrub, token) = (self.shared.clone(), self.scrub.clone(), self.scrubbing.token());
        // The last worker is the least likely to be the one that commits.
        drop(self.shared.workers[self.shared.workers.len() - 1].run(async move || {
            let local = shared
                .shards
                .get()
                .and_then(|shard| shard.store.borrow().clone())
                .expect("the store stays open until its scrub has stopped");
            let work = async {
                local.scrub(&scrub.report).await?;
                // Damaged metadata would show only at the next open, when the good copy in memory is gone. So it is
                // written afresh, unless the store takes no writes, which its status says.
                let _ = local.store().checkpoint().await;
                Ok::<_, kantele_store::Error>(())
            };
            let finished = matches!(token.or_stop(work).await, Some(Ok(())));
            *scrub.state.lock().unwrap() = if finished { ScrubState::Finished } else { ScrubState::Stopped };
        }));
        Ok(())
    }

    pub async fn stop_scrub(&mut self) {
        std::mem::take(&mut self.scrubbing).stop().await;
    }

    pub fn scrub_status(&self) -> ScrubStatus {
        let state = *self.scrub.state.lock().unwrap();
        let ScrubReport { objects_total, objects_checked, bytes_checked, objects_damaged, damage } =
            self.scrub.report.lock().unwrap().clone();
        let damaged = damage.into_iter().map(|damage| DamagedObject {
            bucket: damage.bucket,
            key: damage.key,
            cause: damage.cause.to_string(),
        });
        ScrubStatus {
            state,
            objects_total,
            objects_checked,
            bytes_checked,
            objects_damaged,
            damaged: damaged.collect(),
        }
    }
}

/// Aborts the multipart uploads to which nothing has been added for the expiry time.
async fn expire_uploads<D: Device>(shared: Arc<Shared<D>>, store: Store<D>) {
    let expiry = || Duration::from_secs(shared.settings().options.upload_expiry_seconds.into());
    let mut waited = Duration::ZERO;
    loop {
        // In steps, so that a shorter expiry takes effect at once.
        sleep(Duration::from_secs(1)).await;
        waited += Duration::from_secs(1);
        if waited < expiry().min(EXPIRY_INTERVAL_MAX) {
            continue;
        }
        waited = Duration::ZERO;
        let cutoff_ms = crate::time::now_ms().saturating_sub(expiry().as_secs() * 1000);
        let mut bucket_from = String::new();
        while let Some(bucket) = { store.snapshot().buckets(&bucket_from).next() } {
            let mut from = Vec::new();
            while let Some(upload) = { store.snapshot().uploads(&bucket, &from).next() } {
                from = Snapshot::upload_position(upload.key(), upload.id() + 1);
                let abandoned = upload.created_ms() < cutoff_ms
                    && store.snapshot().parts(&upload, 0).all(|part| part.modified_ms() < cutoff_ms);
                if abandoned && store.abort_upload(&upload).await.is_ok() {
                    log::info!("the upload of {:?} to bucket {:?} has expired", upload.key(), bucket.name());
                }
                yield_now().await;
            }
            bucket_from = format!("{}\0", bucket.name());
            yield_now().await;
        }
    }
}
