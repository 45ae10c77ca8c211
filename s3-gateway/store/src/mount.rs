//! Opening a store. Everything is read and checked before the first write.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use futures_channel::mpsc;
use kantele_runtime::Device;

use crate::checkpoint::Checkpoint;
use crate::disks::{Barrier, Disks};
use crate::format::{LogPosition, StoreId, Superblock};
use crate::journal::{self, Journal, Tail};
use crate::limits::{DEVICES_MAX, ENTRIES_MAX_DEFAULT};
use crate::members::{self, Member, name};
use crate::owner::Durable;
use crate::recovery::Recovery;
use crate::space::Space;
use crate::store::Shared;
use crate::{Error, Lease, OpenError, Owner, Store, Tenure, mirror, unmap};

/// An id is the mount's epoch, followed by a counter of this many bits.
const ID_COUNTER_BITS: u32 = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Existing,
    /// Formats the devices that are blank: as a new store, or as additions to the one on the others.
    CreateIfBlank,
    /// Writes nothing, and passes over damaged metadata. Objects may be missing or of an older version, and some may
    /// fail to read; none reads wrong.
    Salvage,
}

pub struct Options {
    pub mode: Mode,
    /// The id of a new store.
    pub random: [u8; 16],
    pub entries_max: u64,
    /// Whether a device may be formatted although it is a mirror that would take a stale leg back.
    pub allows_forgetful_mirror: bool,
    /// Whether a store that can be read but not written opens halted, as one on a full host always does.
    pub may_open_halted: bool,
    /// The store that a tenure holds.
    pub(crate) owned: Option<StoreId>,
    pub(crate) lease: Arc<Lease>,
    pub(crate) log_blocks: Option<u32>,
}

impl Options {
    pub fn new(mode: Mode, random: [u8; 16]) -> Self {
        Self {
            mode,
            random,
            entries_max: ENTRIES_MAX_DEFAULT,
            allows_forgetful_mirror: false,
            may_open_halted: false,
            owned: None,
            lease: Arc::new(Lease::unlimited()),
            log_blocks: None,
        }
    }

    /// Opens only the store that the tenure holds, and uses it only within its lease.
    pub fn within<D: Device>(self, tenure: &Tenure<D>) -> Self {
        Self {
            owned: Some(tenure.store_id),
            lease: tenure.lease.clone(),
            ..self
        }
    }
}

async fn format_first<D: Device>(device: &D, options: &Options) -> Result<Member<D>, OpenError> {
    // Finding it blank took a while, in which another machine may have formatted it.
    if device.is_shared() && Member::read(device).await?.is_some() {
        return Err(OpenError::Owned {
            device: name(device),
            owner: "another machine".into(),
        });
    }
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
        is_trimmed: true,
        tags: vec![0],
    };
    Member::format(device, &superblock).await
}

async fn read_member<D: Device>(device: &D, mode: Mode) -> Result<Option<Member<D>>, OpenError> {
    match mirror::read_member(device).await {
        // A leg that cannot be read cannot be compared. The mirror itself turns to another, which will do for a salvage.
        Err(OpenError::Store(Error::Io { .. })) if mode == Mode::Salvage => Member::read(device).await,
        outcome => outcome,
    }
}

/// Sorts devices into those that have a superblock, and blank ones that may be formatted. It writes nothing.
async fn survey<D: Device>(devices: &[D], options: &Options) -> Result<(Vec<Member<D>>, Vec<D>), OpenError> {
    if !(1..=DEVICES_MAX).contains(&devices.len()) {
        return Err(OpenError::DeviceCount);
    }
    let (mut found, mut blank) = (Vec::new(), Vec::new());
    for device in devices {
        if let Some(member) = read_member(device, options.mode).await? {
            found.push(member);
            continue;
        }
        members::require_blank(device).await?;
        if options.mode != Mode::CreateIfBlank {
            return Err(OpenError::Blank(name(device)));
        } else if let Some(mirror) = device.forgetful_mirror().filter(|_| !options.allows_forgetful_mirror) {
            return Err(OpenError::ForgetfulMirror(mirror.into()));
        }
        blank.push(device.clone());
    }
    Ok((
        if found.is_empty() {
            found
        } else {
            members::arrange(found, devices)?
        },
        blank,
    ))
}

/// The id and device 0 of the store on these devices, unless all are blank. It writes nothing.
pub async fn identify<D: Device>(devices: &[D], options: &Options) -> Result<Option<(StoreId, D)>, OpenError> {
    // Proving a device blank takes long. It is needed here only before a reservation, which would shut its user out.
    if let [device] = devices
        && !device.is_shared()
        && read_member(device, options.mode).await?.is_none()
    {
        return Ok(None);
    }
    let (members, _) = survey(devices, options).await?;
    Ok(members
        .first()
        .map(|first| (first.superblock.store_id, first.device.clone())))
}

/// Reads and checks all that a mount would, and writes nothing.
pub async fn rehearse<D: Device>(devices: &[D], options: &Options) -> Result<(), OpenError> {
    let (members, _) = survey(devices, options).await?;
    if !members.is_empty() {
        Loaded::read(members, options.mode)
            .await?
            .recovery
            .index
            .drop_in_slices()
            .await;
    }
    Ok(())
}

/// A store as it has been read, before the mount's first write.
struct Loaded<D> {
    members: Vec<Member<D>>,
    superblock: Superblock,
    space: Arc<Space>,
    recovery: Recovery,
    checkpoint: Checkpoint,
    journal: Journal,
    tail: Option<Tail>,
}

impl<D: Device> Loaded<D> {
    async fn read(members: Vec<Member<D>>, mode: Mode) -> Result<Self, OpenError> {
        let is_salvage = mode == Mode::Salvage;
        let superblock = members[0].superblock.clone();
        let space = Arc::new(Space::default());
        for member in &members {
            let usable = member.superblock.first_data_block()..member.superblock.device_blocks;
            space.add_device(usable, superblock.is_trimmed);
        }
        if is_salvage {
            space.refuse(Error::ReadOnly);
        } else {
            mirror::compare_metadata(&members).await?;
        }

        let sources = members.iter().map(|member| member.source.clone()).collect();
        let disks = members::unleased_disks(sources)?;
        let mut recovery = Recovery::new(space.clone(), is_salvage);
        let checkpoint = disks
            .close_on_error(Checkpoint::load(&disks, superblock.checkpoint, &mut recovery))
            .await?;
        let (journal, tail) = disks
            .close_on_error(Journal::replay(&disks, &superblock, &mut recovery))
            .await?;
        recovery.name_lost_buckets();
        recovery.derive_free_space(&disks, &checkpoint).await?;
        if !is_salvage {
            mirror::compare_data(&members, &recovery.index).await?;
        }
        Ok(Self {
            members,
            superblock,
            space,
            recovery,
            checkpoint,
            journal,
            tail,
        })
    }

    /// On a full host, the room for the mount's writes comes from the store's own free space and old log.
    async fn make_room_to_settle(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        match self.journal.provision_settling(disks, self.tail.as_ref()).await {
            Err(error) if error.is_host_full() => self.space.note_failure(&error),
            other => return other,
        }
        unmap::all_if_host_is_full(disks, &self.space).await;
        disks
            .unmap(&self.journal.unused(self.superblock.log_start, self.tail.as_ref()), ())
            .await?;
        self.journal.provision_settling(disks, self.tail.as_ref()).await
    }

    /// Makes every later mount come to the same verdict, and begins a new epoch.
    async fn settle(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        // After a killed process, what was read may be only in a cache.
        disks.flush(Barrier::BeforeMount, 0..self.members.len()).await?;
        // The next mount may see another copy, or another leg of a mirror. It must follow the same epoch.
        members::write_superblock(disks, 0, &self.superblock, self.members[0].weaker_copy).await?;
        self.make_room_to_settle(disks).await?;
        self.journal.settle(disks, self.tail.take()).await?;

        let own_tag = |member: &Member<D>| member.superblock.tags[member.superblock.device_index];
        self.superblock.epoch += 1;
        self.superblock.generation += 1;
        self.superblock.log_reached = self.journal.reached();
        self.superblock.is_trimmed = false;
        self.superblock.tags = self.members.iter().map(own_tag).collect();
        // Device 0 comes last, since it may now list a device for the first time.
        for (index, member) in self.members.iter().enumerate().rev() {
            if !member.copies_agree {
                log::warn!(
                    "repairing a stale or damaged superblock copy on bdev {:?}",
                    name(&member.device)
                );
            }
            let contents = if index == 0 {
                &self.superblock
            } else {
                &member.superblock
            };
            members::write_superblock(disks, index, contents, member.weaker_copy).await?;
        }
        Ok(())
    }
}

impl<D: Device> Store<D> {
    /// Devices may come in any order. Nothing commits until the returned owner runs, on this thread.
    pub async fn open(devices: &[D], options: Options) -> Result<(Self, Owner<D>), OpenError> {
        let (mut members, mut blank) = survey(devices, &options).await?;
        let id = members
            .first()
            .map_or(options.random, |first| first.superblock.store_id);
        if options.owned.is_some_and(|owned| owned != id) {
            return Err(OpenError::InUse(name(&devices[0])));
        }
        if members.is_empty() {
            members.push(format_first(&blank.remove(0), &options).await?);
        }
        let mut loaded = Loaded::read(members, options.mode).await?;

        let ordered = Arc::new(RwLock::new(
            loaded.members.iter().map(|member| member.device.clone()).collect(),
        ));
        let disks = members::metadata_disks(Arc::clone(&ordered), options.lease.clone())?;
        if options.mode != Mode::Salvage {
            match loaded.settle(&disks).await {
                Err(cause) if options.may_open_halted || cause.is_host_full() => {
                    loaded.space.refuse(Error::Halted(Arc::new(cause)));
                }
                outcome => outcome?,
            }
        }

        let Loaded {
            superblock,
            space,
            recovery,
            checkpoint,
            journal,
            ..
        } = loaded;
        let (requests, inbox) = mpsc::unbounded();
        let shared = Arc::new(Shared {
            id,
            devices: ordered,
            space,
            lease: options.lease,
            published: RwLock::new(recovery.index.clone()),
            next_id: AtomicU64::new(u64::from(superblock.epoch) << ID_COUNTER_BITS),
            places: Arc::new(async_lock::Semaphore::new(crate::store::COMMITS_QUEUED_MAX)),
            requests,
            losses: recovery.losses.unwrap_or_default(),
        });
        let durable = Durable {
            superblock,
            checkpoint,
            journal,
            index: recovery.index,
        };
        let owner = Owner::new(shared.clone(), disks, durable, inbox, options.entries_max);
        for device in blank {
            owner.add_device(device).await?;
        }
        Ok((Self { shared }, owner))
    }
}
