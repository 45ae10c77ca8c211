//! Reading a store: its checkpoint, then its spills and its log, and from those its free space. Nothing here writes.

use std::sync::Arc;

use kantele_runtime::Device;

use super::mirror;
use super::options::{Mode, Options};
use super::survey::Survey;
use crate::disks::members::{self, Member};
use crate::error::{Error, OpenError};
use crate::format::Superblock;
use crate::index::{Index, Rebuild};
use crate::metadata::{Checkpoint, Journal, Metadata, Recovery, Spill, Tail};
use crate::space::Space;

/// A store as it has been read and checked, before the mount's first write.
pub struct Loaded<D> {
    pub members: Vec<Member<D>>,
    /// The superblock of device 0.
    pub superblock: Superblock,
    pub space: Arc<Space>,
    pub index: Index,
    pub checkpoint: Checkpoint,
    pub spill: Option<Spill>,
    pub journal: Journal,
    /// The last batch of the log, until the mount has settled it.
    pub(super) tail: Option<Tail>,
    /// The damage that a salvage passed over.
    pub losses: Vec<String>,
}

impl<D: Device> Loaded<D> {
    /// Reads the store that these members make up.
    pub async fn read(members: Vec<Member<D>>, mode: Mode) -> Result<Self, OpenError> {
        let superblock = members[0].superblock.clone();
        let space = Arc::new(Space::default());
        for member in &members {
            let data_area = member.superblock.first_data_block()..member.superblock.device_blocks;
            space.add_device(data_area, superblock.is_trimmed);
        }

        let rebuild = Rebuild::new(space.clone());
        let mut recovery = if mode == Mode::Salvage {
            space.health.refuse(Error::ReadOnly);
            Recovery::salvaging(rebuild)
        } else {
            mirror::compare_metadata(&members).await?;
            Recovery::strict(rebuild)
        };

        let outcome = read_metadata(&members, mode, &mut recovery).await;
        let losses = recovery.policy.losses().cloned().unwrap_or_default();
        let index = recovery.sink.into_index();
        let Metadata {
            checkpoint,
            spill,
            journal,
            tail,
        } = match outcome {
            Ok(metadata) => metadata,
            Err(error) => {
                index.drop_in_slices(&space).await;
                return Err(error);
            }
        };
        Ok(Self {
            members,
            superblock,
            space,
            index,
            checkpoint,
            spill,
            journal,
            tail,
            losses,
        })
    }
}

/// Rebuilds the index and the free space in `recovery`.
async fn read_metadata<D: Device>(
    members: &[Member<D>],
    mode: Mode,
    recovery: &mut Recovery<Rebuild>,
) -> Result<Metadata, OpenError> {
    let superblock = &members[0].superblock;
    let sources = members.iter().map(|member| member.source.clone()).collect();
    let disks = members::unleased_disks(sources)?;

    let metadata = Metadata::read(&disks, superblock, recovery).await?;
    if mode != Mode::Salvage {
        mirror::compare_maps(members, recovery.sink.index()).await?;
    }
    Rebuild::finish(recovery, &disks, &metadata).await?;

    if mode != Mode::Salvage {
        mirror::compare_data(members, recovery.sink.index()).await?;
    }
    Ok(metadata)
}

/// Compares the legs of any mirror as a mount would, for whoever must write before the mount does.
pub async fn require_equal_legs<D: Device>(devices: &[D], options: &Options) -> Result<(), OpenError> {
    for device in devices {
        if !members::legs(device)?.is_empty() {
            return rehearse(devices, options).await;
        }
    }
    Ok(())
}

/// Reads and checks all that a mount would, and keeps nothing.
async fn rehearse<D: Device>(devices: &[D], options: &Options) -> Result<(), OpenError> {
    let survey = Survey::of(devices, options).await?;
    if !survey.members.is_empty() {
        let loaded = Loaded::read(survey.members, options.mode).await?;
        loaded.index.drop_in_slices(&loaded.space).await;
    }
    Ok(())
}
