//! Finding out what the given devices hold, and formatting the first device of a new store.

use kantele_runtime::Device;

use super::mirror;
use super::options::{Mode, Options};
use crate::disks::members::{self, Member, name};
use crate::error::{Error, OpenError};
use crate::format::{Features, LogPosition, StoreId, Superblock};
use crate::limits::DEVICES_MAX;
use crate::metadata::default_log_blocks;

/// The devices that a store is to be opened on, sorted by what they hold.
pub struct Survey<D> {
    /// The devices that have a superblock, in the store's order. Unless there are none, they are one whole store.
    pub members: Vec<Member<D>>,
    /// The devices that are blank, and may be formatted.
    pub blank: Vec<D>,
}

impl<D: Device> Survey<D> {
    /// Looks at each device, and writes nothing.
    pub async fn of(devices: &[D], options: &Options) -> Result<Self, OpenError> {
        if !(1..=DEVICES_MAX).contains(&devices.len()) {
            return Err(OpenError::DeviceCount);
        }
        let mut members = Vec::new();
        let mut blank = Vec::new();
        for device in devices {
            if let Some(member) = read_member(device, options.mode).await? {
                members.push(member);
            } else {
                require_formattable(device, options).await?;
                blank.push(device.clone());
            }
        }
        if !members.is_empty() {
            members = members::arrange(members, devices)?;
        }
        Ok(Self { members, blank })
    }

    /// The id of the store that was found, unless all devices are blank.
    pub fn store_id(&self) -> Option<StoreId> {
        Some(self.members.first()?.superblock.store_id)
    }

    /// Makes the first blank device an empty store. The survey must have found no store.
    pub async fn create_store(&mut self, options: &Options) -> Result<(), OpenError> {
        assert!(self.members.is_empty());
        let device = self.blank.remove(0);
        // Finding the device blank took a while, in which another machine may have formatted it.
        if device.is_shared() && Member::read(&device).await?.is_some() {
            return Err(OpenError::Owned {
                device: name(&device),
                owner: "another machine".into(),
            });
        }
        let device_blocks = members::blocks(&device);
        let superblock = Superblock {
            store_id: options.random,
            device_index: 0,
            device_blocks,
            generation: 0,
            epoch: 0,
            log_blocks: options.log_blocks.unwrap_or(default_log_blocks(device_blocks)),
            log_start: LogPosition::default(),
            checkpoint: None,
            log_reached: 0,
            is_trimmed: true,
            features: Features::empty(),
            spills: None,
            tags: vec![0],
        };
        self.members.push(Member::format(&device, &superblock).await?);
        Ok(())
    }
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
    let survey = Survey::of(devices, options).await?;
    let Some(first) = survey.members.first() else {
        return Ok(None);
    };
    Ok(Some((first.superblock.store_id, first.device.clone())))
}

/// The id of the store that the first formatted one of these devices belongs to. It reads the superblocks of all.
pub async fn store_id_on<D: Device>(devices: &[D]) -> Result<Option<StoreId>, OpenError> {
    let mut first = None;
    for device in devices {
        let member = Member::read(device).await?;
        first = first.or(member.map(|member| member.superblock.store_id));
    }
    Ok(first)
}

async fn read_member<D: Device>(device: &D, mode: Mode) -> Result<Option<Member<D>>, OpenError> {
    match mirror::read_member(device).await {
        // A leg that cannot be read cannot be compared. The mirror itself turns to another, which will do for a salvage.
        Err(OpenError::Store(Error::Io { .. })) if mode == Mode::Salvage => Member::read(device).await,
        outcome => outcome,
    }
}

/// Fails unless a device without a superblock is blank, and the options allow it to be formatted.
async fn require_formattable<D: Device>(device: &D, options: &Options) -> Result<(), OpenError> {
    members::require_blank(device).await?;
    if options.mode != Mode::CreateIfBlank {
        return Err(OpenError::Blank(name(device)));
    }
    if let Some(mirror) = device.forgetful_mirror()
        && !options.allows_forgetful_mirror
    {
        return Err(OpenError::ForgetfulMirror(mirror.into()));
    }
    Ok(())
}
