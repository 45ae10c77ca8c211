//! Opening a store. Everything is read and checked before the first write.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use futures_channel::mpsc;
use kantele_runtime::{Device, yield_now};

use crate::checkpoint::Checkpoint;
use crate::disks::{Barrier, Disks};
use crate::format::{Address, Extent, LogPosition, Malformed, Record, Superblock};
use crate::index::{ENTRIES_PER_SLICE, Index};
use crate::journal::{self, Journal};
use crate::limits::{DEVICES_MAX, ENTRIES_MAX_DEFAULT};
use crate::members::{self, Member, name};
use crate::space::Space;
use crate::store::Shared;
use crate::{Bucket, Content, Error, OpenError, Owner, Store, catalog};

/// An id is the mount's epoch, followed by a counter of this many bits.
const ID_COUNTER_BITS: u32 = 36;
const LOSSES_LISTED_MAX: usize = 100;
/// Extents are sorted a region at a time, so that no sort takes long.
const REGION_BLOCKS: u64 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Existing,
    /// Formats the devices that are blank: as a new store, or as additions to the one on the others.
    CreateIfBlank,
    /// Writes nothing, and passes over damaged metadata. Objects may be missing or of an older version, and some may
    /// fail to read; none reads wrong.
    Salvage,
}

/// Claims the store with this id, or fails if someone else has. The claim is dropped when the store has closed.
pub type Lock = Box<dyn Fn([u8; 16]) -> Option<Box<dyn Any>>>;

pub struct Options {
    pub mode: Mode,
    /// The id of a new store.
    pub random: [u8; 16],
    pub entries_max: u64,
    pub lock: Option<Lock>,
    pub(crate) log_blocks: Option<u32>,
}

impl Options {
    pub fn new(mode: Mode, random: [u8; 16]) -> Self {
        Self { mode, random, entries_max: ENTRIES_MAX_DEFAULT, lock: None, log_blocks: None }
    }
}

/// The index as it is rebuilt, and what to do about damage on the way.
pub(crate) struct Recovery {
    index: Index,
    space: Arc<Space>,
    pub pieces: Vec<Content>,
    /// Present in a salvage.
    losses: Option<Vec<String>>,
}

impl Recovery {
    pub fn tolerate(&mut self, error: OpenError) -> Result<(), OpenError> {
        let Some(losses) = &mut self.losses else { return Err(error) };
        if losses.len() < LOSSES_LISTED_MAX {
            losses.push(match error {
                OpenError::Damaged { part, device, offset, cause } => {
                    format!("{part}, byte {offset} of bdev {device:?}: {cause}")
                }
                other => other.to_string(),
            });
        }
        Ok(())
    }

    pub fn damaged<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        at: Address,
        cause: &'static str,
    ) -> Result<(), OpenError> {
        self.tolerate(OpenError::Damaged { part, device: disks.name(at.device()), offset: at.byte_offset(), cause })
    }

    pub async fn apply<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        at: Address,
        mut records: &[u8],
    ) -> Result<(), OpenError> {
        for count in 1usize.. {
            if records.is_empty() {
                break;
            }
            let decoded = Record::decode(&mut records, &self.space).inspect_err(|_| records = &[]);
            if let Err(Malformed(cause)) = decoded.and_then(|record| self.index.apply(record, &mut self.pieces)) {
                self.damaged(disks, part, at, cause)?;
            }
            if count.is_multiple_of(4 * ENTRIES_PER_SLICE) {
                yield_now().await;
            }
        }
        Ok(())
    }

    /// Without this, damage to a bucket's entry would hide all its objects.
    fn name_lost_buckets(&mut self) {
        let Some(losses) = &mut self.losses else { return };
        for id in catalog::lost_buckets(&self.index) {
            let name = format!("lost-{id:x}");
            let record = Record::Put(Bucket::head(&name, id, 0, &[]), Content::empty(&self.space));
            self.index.apply(record, &mut Vec::new()).expect("a put always applies");
            if losses.len() < 2 * LOSSES_LISTED_MAX {
                losses.push(format!("a bucket's name is lost; its objects are in bucket {name:?}"));
            }
        }
    }

    /// Whatever the index and the checkpoint do not use is free.
    async fn derive_free_space<D: Device>(
        &mut self,
        disks: &Disks<D>,
        checkpoint: &Checkpoint,
    ) -> Result<(), OpenError> {
        let mut regions = BTreeMap::<_, Vec<Extent>>::new();
        let mut add = |extent: Extent| {
            regions.entry((extent.start.device(), extent.start.block() / REGION_BLOCKS)).or_default().push(extent)
        };
        checkpoint.extents.iter().copied().for_each(&mut add);
        let mut data_blocks = 0;
        for (count, (_, content)) in self.index.after(Bound::Unbounded).enumerate() {
            for extent in content.extents() {
                data_blocks += u64::from(extent.blocks);
                add(extent);
            }
            if count.is_multiple_of(16 * ENTRIES_PER_SLICE) {
                yield_now().await;
            }
        }
        for mut extents in regions.into_values() {
            extents.sort_unstable();
            extents.dedup_by(|next, run| {
                let blocks =
                    run.blocks.checked_add(next.blocks).filter(|_| run.start.plus(run.blocks.into()) == next.start);
                blocks.map(|blocks| run.blocks = blocks).is_some()
            });
            if let Some(extent) = extents.into_iter().find(|&extent| !self.space.claim(extent)) {
                self.damaged(disks, "index", extent.start, "an extent is used twice, or lies outside the data area")?;
            }
            yield_now().await;
        }
        self.pieces.clear();
        self.space.start_accounting(data_blocks, self.index.bytes, checkpoint.blocks());
        Ok(())
    }
}

async fn format_first<D: Device>(device: &D, options: &Options) -> Result<Member<D>, OpenError> {
    let device_blocks = members::blocks(device);
    let superblock = Superblock {
        store_id: options.random,
        device_index: 0,
        device_blocks,
        generation: 0,
        epoch: 0,
        log_blocks: options.log_blocks.unwrap_or(journal::default_blocks(device_blocks)),
        log_start: LogPosition::default(),
        checkpoint: None,
        log_reached: 0,
        tags: vec![0],
    };
    Member::format(device, &superblock).await
}

/// Sorts devices into the store's members, in order, and blank ones that are to join it.
async fn survey<D: Device>(devices: &[D], options: &Options) -> Result<(Vec<Member<D>>, Vec<D>), OpenError> {
    if !(1..=DEVICES_MAX).contains(&devices.len()) {
        return Err(OpenError::DeviceCount);
    }
    let (mut found, mut blank) = (Vec::new(), Vec::new());
    for device in devices {
        match Member::read(device).await? {
            Some(member) => found.push(member),
            None => {
                members::require_blank(device).await?;
                if options.mode != Mode::CreateIfBlank {
                    return Err(OpenError::Blank(name(device)));
                }
                blank.push(device.clone());
            }
        }
    }
    if found.is_empty() {
        found.push(format_first(&blank.remove(0), options).await?);
    }
    Ok((members::arrange(found, devices)?, blank))
}

impl<D: Device> Store<D> {
    /// Devices may come in any order. Nothing commits until the returned owner runs, on this thread.
    pub async fn open(devices: &[D], options: Options) -> Result<(Self, Owner<D>), OpenError> {
        let (members, blank) = survey(devices, &options).await?;
        let in_use = || OpenError::InUse(name(&members[0].device));
        let lock =
            options.lock.as_ref().map(|lock| lock(members[0].superblock.store_id).ok_or_else(in_use)).transpose()?;
        // Whoever held the lock before may have moved on since the survey.
        let members = if lock.is_some() { reread(members, devices).await? } else { members };
        let mut superblock = members[0].superblock.clone();

        let ordered = Arc::new(RwLock::new(members.iter().map(|member| member.device.clone()).collect()));
        let disks = members::metadata_disks(Arc::clone(&ordered))?;
        let space = Arc::new(Space::default());
        for Member { superblock, .. } in &members {
            space.add_device(superblock.first_data_block()..superblock.device_blocks);
        }

        let salvage = options.mode == Mode::Salvage;
        let mut recovery = Recovery {
            index: Index::default(),
            space: space.clone(),
            pieces: Vec::new(),
            losses: salvage.then(Vec::new),
        };
        if salvage {
            space.refuse(Error::ReadOnly);
        }
        let checkpoint = disks.close_on_error(Checkpoint::load(&disks, superblock.checkpoint, &mut recovery)).await?;
        let (journal, tail) = disks.close_on_error(Journal::replay(&disks, &superblock, &mut recovery)).await?;
        recovery.name_lost_buckets();
        recovery.derive_free_space(&disks, &checkpoint).await?;

        if !salvage {
            // After a killed process, what was read may be only in a cache.
            disks.flush(Barrier::BeforeMount, 0..members.len()).await?;
            // The next mount may see another copy, or another leg of a mirror. It must follow the same epoch.
            members::write_superblock(&disks, 0, &superblock, members[0].weaker_copy).await?;
            journal.settle(&disks, tail).await?;
            superblock.epoch += 1;
            superblock.generation += 1;
            superblock.log_reached = journal.reached();
            superblock.tags =
                members.iter().map(|member| member.superblock.tags[member.superblock.device_index]).collect();
            // Device 0 comes last, since it may now list a device for the first time.
            for (index, member) in members.iter().enumerate().rev() {
                if !member.copies_agree {
                    log::warn!("repairing a stale or damaged superblock copy on bdev {:?}", name(&member.device));
                }
                let contents = if index == 0 { &superblock } else { &member.superblock };
                members::write_superblock(&disks, index, contents, member.weaker_copy).await?;
            }
        }

        let (requests, inbox) = mpsc::unbounded();
        let shared = Arc::new(Shared {
            id: superblock.store_id,
            devices: ordered,
            space,
            published: RwLock::new(recovery.index.clone()),
            next_id: AtomicU64::new(u64::from(superblock.epoch) << ID_COUNTER_BITS),
            places: Arc::new(async_lock::Semaphore::new(crate::store::COMMITS_QUEUED_MAX)),
            requests,
            losses: recovery.losses.unwrap_or_default(),
        });
        let durable = crate::owner::Durable { superblock, checkpoint, journal, index: recovery.index };
        let owner = Owner::new(shared.clone(), disks, durable, inbox, options.entries_max, lock);
        for device in blank {
            owner.add_device(device).await?;
        }
        Ok((Self { shared }, owner))
    }
}

async fn reread<D: Device>(members: Vec<Member<D>>, given: &[D]) -> Result<Vec<Member<D>>, OpenError> {
    let mut fresh = Vec::new();
    for Member { device, .. } in members {
        fresh.push(Member::read(&device).await?.ok_or_else(|| OpenError::Forgetful(name(&device)))?);
    }
    members::arrange(fresh, given)
}
