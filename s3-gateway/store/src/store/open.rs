//! Opening a store. Everything is read and checked before the first write to a store that exists.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use kantele_runtime::Device;

use super::handle::Store;
use crate::commit::{Durable, IndexLimits, Owner, Published, Queues, StoreState};
use crate::disks::members::{self, name};
use crate::error::{Error, OpenError};
use crate::mount::{Loaded, Mode, Options, Survey};
use crate::tenure::Tenure;

/// An id is the mount's epoch, followed by a counter of this many bits.
const ID_COUNTER_BITS: u32 = 36;

impl Options {
    /// Opens only the store that the tenure holds, and uses that store only within the tenure's lease.
    pub fn within<D: Device>(self, tenure: &Tenure<D>) -> Self {
        Self {
            owned: Some(tenure.store_id),
            lease: tenure.lease.clone(),
            ..self
        }
    }
}

impl<D: Device> Store<D> {
    /// Opens the store on these devices, which may come in any order. Nothing commits until the returned owner runs,
    /// on this thread.
    pub async fn open(devices: &[D], options: Options) -> Result<(Self, Owner<D>), OpenError> {
        let mut survey = Survey::of(devices, &options).await?;
        let id = survey.store_id().unwrap_or(options.random);
        if options.owned.is_some_and(|owned| owned != id) {
            return Err(OpenError::InUse(name(&devices[0])));
        }
        if survey.members.is_empty() {
            survey.create_store(&options).await?;
        }
        let mut loaded = Loaded::read(survey.members, options.mode).await?;

        let in_order = loaded.members.iter().map(|member| member.device.clone()).collect();
        let devices = Arc::new(RwLock::new(in_order));
        let disks = members::metadata_disks(devices.clone(), options.lease.clone())?;
        if options.mode != Mode::Salvage
            && let Err(cause) = loaded.make_verdict_stick(&disks).await
        {
            if !options.may_open_halted && !cause.is_host_full() {
                loaded.index.drop_in_slices(&loaded.space).await;
                return Err(cause.into());
            }
            loaded.space.health.refuse(Error::Halted(Arc::new(cause)));
        }

        let (queues, inboxes) = Queues::new();
        let shared = Arc::new(StoreState {
            id,
            devices,
            health: loaded.space.health.clone(),
            space: loaded.space,
            lease: options.lease,
            limits: IndexLimits::new(options.entries_max, options.index_memory_bytes_max, &loaded.index),
            published: Published::new(loaded.index),
            next_id: AtomicU64::new(u64::from(loaded.superblock.epoch) << ID_COUNTER_BITS),
            queues,
            use_clock: Default::default(),
            keeps: Default::default(),
            features: loaded.superblock.features.bits().into(),
            checkpoint_waits: AtomicU64::new(0),
            refused_bytes: AtomicU64::new(0),
            losses: loaded.losses,
        });
        let durable = Durable {
            superblock: loaded.superblock,
            checkpoint: loaded.checkpoint,
            spill: loaded.spill,
            journal: loaded.journal,
        };
        let mut owner = Owner::new(shared.clone(), inboxes, disks, durable);
        for device in survey.blank {
            owner.add_device(device).await?;
        }
        Ok((Self { shared, outlet: None }, owner))
    }
}
