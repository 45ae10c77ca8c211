//! Opening a bdev: whether it can serve its purpose, and all that I/O needs to know about it afterwards.
//!
//! Invariants:
//! - A store's bdev is claimed, and its file is locked exclusively, for as long as the bdev is open.
//! - A stalled bdev is not opened, since its late writes could land on top of a new user's.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use kantele_runtime::{DeviceInfo, Durability};
use rustix::io::Errno;

use super::describe;
use super::descriptor::{Access, Descriptor};
use super::facts::Facts;
use super::foreign_memory::ForeignMemory;
use super::ram_contents::RamContents;
use crate::backing_file::{BackingFile, FileUser};
use crate::spdk::thread::AppThread;
use crate::vitals::Vitals;

/// Reads from object bdevs get one part in this many of SPDK's I/O descriptors.
const OBJECT_READS_SHARE: usize = 4;

/// What a bdev is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Read,
    /// Writing, beside other writers.
    Write,
    /// Writing as the only writer, as a store does.
    Own,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("bdev {0:?} does not exist")]
    Missing(String),
    #[error("bdev {0:?} is in use: a store, a writable export or another bdev has it")]
    InUse(String),
    #[error("the file of bdev {0:?} is in use by a store or a writable export, in this process or another")]
    FileInUse(String),
    #[error("bdev {0:?} does not answer")]
    Stalled(String),
    #[error("bdev {0:?} has metadata with its blocks, which is not supported; format it without")]
    Metadata(String),
    #[error("bdev {0:?} is zoned, which is not supported")]
    Zoned(String),
    #[error("bdev {0:?} takes writes only in units of {1} blocks, as raid5f does, which is not supported")]
    WriteUnit(String, u32),
    #[error("raid1 {0:?} was assembled over a bdev that takes no flushes, and passes none on; restart the target")]
    LostFlush(String),
    #[error("bdev {0:?} is an object, and cannot be written to")]
    ReadOnly(String),
    #[error("cannot open bdev {0:?}: {1}")]
    Other(String, std::io::Error),
}

/// What all handles and channels of one opening share.
pub struct OpenBdev {
    pub descriptor: Descriptor,
    pub info: DeviceInfo,
    /// Where a mirror's leg has the device's first byte. It is zero for all other bdevs.
    pub start: u64,
    /// The file flushes and unmaps in the bdev's place: aio would block the reactor, and uring does neither.
    pub file: Option<BackingFile>,
    pub has_flush: bool,
    /// The blocks that a flush names.
    pub flush_blocks: Range<u64>,
    pub has_unmap: bool,
    /// A thread that has this many I/Os in flight starts none on this bdev.
    pub in_flight_max: usize,
    pub foreign_memory: ForeignMemory,
    pub ram_contents: RamContents,
    pub vitals: Arc<Vitals>,
    /// The NVMe namespaces under this bdev that have turned out to have no reservations.
    pub unfenced: Mutex<BTreeSet<String>>,
    /// Whether another machine might be able to write to this bdev.
    pub is_shared: bool,
    /// The name of a raid1 in this bdev that has no superblock.
    pub forgetful_mirror: Option<String>,
}

impl OpenBdev {
    pub fn open(
        app: AppThread,
        name: &str,
        purpose: Purpose,
        on_removed: impl FnOnce() + 'static,
    ) -> Result<Self, OpenError> {
        if Vitals::of(name).is_stalled() {
            return Err(OpenError::Stalled(name.into()));
        }
        let mut descriptor = open_descriptor(app, name, purpose, on_removed)?;
        let facts = describe::by_descriptor(app, &descriptor);
        if purpose == Purpose::Own && !descriptor.claim(app) {
            return Err(OpenError::InUse(facts.name));
        }
        require_support(&facts, purpose)?;
        let file = find_and_lock_file(&facts, purpose)?;

        // `name` may be an alias.
        let vitals = Vitals::of(&facts.name);
        if purpose == Purpose::Own
            && let Some(file) = &file
        {
            file.watch(&vitals);
        }

        let durability = facts.durability(file.as_ref());
        let foreign_memory = facts.foreign_memory();
        let is_local_file = file.as_ref().is_some_and(|file| file.is_local);
        let info = DeviceInfo {
            name: facts.name.clone(),
            block_bytes: facts.block_bytes,
            blocks: facts.blocks,
            memory_alignment: facts.alignment,
            takes_any_memory: foreign_memory == ForeignMemory::Any,
            durability,
        };
        Ok(Self {
            ram_contents: RamContents::of(&descriptor, &facts),
            descriptor,
            info,
            start: 0,
            file,
            has_flush: facts.has_flush && durability != Durability::Volatile && purpose != Purpose::Read,
            flush_blocks: facts.flush_blocks(),
            has_unmap: facts.has_unmap,
            in_flight_max: in_flight_max(app, &facts),
            foreign_memory,
            vitals,
            unfenced: Mutex::default(),
            is_shared: !facts.is_memory() && !is_local_file,
            forgetful_mirror: facts.forgetful_mirror().map(String::from),
        })
    }

    /// The facts as they are now: a mirror's legs come and go.
    pub fn facts(&self, app: AppThread) -> Facts {
        describe::by_descriptor(app, &self.descriptor)
    }
}

fn open_descriptor(
    app: AppThread,
    name: &str,
    purpose: Purpose,
    on_removed: impl FnOnce() + 'static,
) -> Result<Descriptor, OpenError> {
    let access = match purpose {
        Purpose::Read => Access::Read,
        Purpose::Write | Purpose::Own => Access::Write,
    };
    Descriptor::open(app, name, access, on_removed).map_err(|errno| match errno {
        Errno::NODEV | Errno::INVAL => OpenError::Missing(name.into()),
        Errno::PERM => OpenError::InUse(name.into()),
        other => OpenError::Other(name.into(), other.into()),
    })
}

/// Refuses the bdevs on which our I/O would fail, or would lose data.
fn require_support(facts: &Facts, purpose: Purpose) -> Result<(), OpenError> {
    let name = facts.name.clone();
    if facts.has_metadata {
        return Err(OpenError::Metadata(name));
    }
    if purpose == Purpose::Read {
        return Ok(());
    }
    if facts.is_object() {
        return Err(OpenError::ReadOnly(name));
    }
    if let Some(mirror) = facts.mirror_without_flush() {
        return Err(OpenError::LostFlush(mirror.into()));
    }
    if facts.is_zoned {
        return Err(OpenError::Zoned(name));
    }
    if facts.write_unit_blocks > 1 {
        return Err(OpenError::WriteUnit(name, facts.write_unit_blocks));
    }
    Ok(())
}

/// The file under a bdev that is to be written to, if the bdev has one.
fn find_and_lock_file(facts: &Facts, purpose: Purpose) -> Result<Option<BackingFile>, OpenError> {
    let user = match purpose {
        Purpose::Read => return Ok(None),
        Purpose::Write => FileUser::Export,
        Purpose::Own => FileUser::Store { bytes: facts.bytes() },
    };
    let Some(file) = facts.file().and_then(|path| BackingFile::find(path, user)) else {
        return Ok(None);
    };
    if !file.try_lock() {
        return Err(OpenError::FileInUse(facts.name.clone()));
    }
    Ok(Some(file))
}

fn in_flight_max(app: AppThread, facts: &Facts) -> usize {
    if !facts.is_object() {
        return usize::MAX;
    }
    // A read from an object needs further I/O descriptors, and would wait for ever if such reads had them all.
    let for_each_reactor = describe::io_pool_size(app) / OBJECT_READS_SHARE / app.cores().len();
    for_each_reactor.max(1)
}
