//! The task that adds devices. It waits neither for the committer nor for the checkpointer, nor they for it, except
//! that they take turns to write device 0's superblock.
//!
//! Invariants:
//! - One device is added at a time, so no two get the same index.
//! - Nothing is allocated on a device until both copies of device 0's superblock list it.

use std::rc::Rc;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::StreamExt;
use kantele_runtime::Device;

use super::owner_state::OwnerState;
use super::queue::GrowthRequest;
use crate::disks::members::{self, Member};
use crate::error::OpenError;
use crate::format::{Features, LogPosition, Superblock, narrow};
use crate::limits::DEVICES_MAX;

pub struct Grower<D: Device> {
    pub owner: Rc<OwnerState<D>>,
    pub inbox: UnboundedReceiver<GrowthRequest<D>>,
}

impl<D: Device> Grower<D> {
    /// Adds devices until the queue is closed and empty.
    pub async fn serve(mut self) {
        while let Some(request) = self.inbox.next().await {
            let outcome = self.add_device(request.device).await;
            // The caller may have given up.
            let _ = request.reply.send(outcome);
        }
    }

    /// Formats a device that has been found blank, and makes it part of the store. If a crash comes in between, a mount
    /// that is given the device finishes the addition, and one that is not given it does not miss it.
    pub async fn add_device(&mut self, device: D) -> Result<(), OpenError> {
        let store = &self.owner.store;
        store.health.require_writable()?;
        let device_index = store.devices.read().unwrap().len();
        if device_index == DEVICES_MAX {
            return Err(OpenError::DeviceCount);
        }
        self.require_no_member(&device, device_index).await?;

        // 1. Device 0 takes a new generation. That is the tag, which no other attempt to add a device has had.
        let first = self.owner.update_superblock(|_| {}).await?;
        assert_eq!(first.tags.len(), device_index);
        let tag: u32 = narrow(first.generation % (1 << u32::BITS));

        // 2. The new device gets its superblock.
        let mut superblock = Superblock {
            device_index,
            device_blocks: members::blocks(&device),
            log_blocks: 0,
            log_start: LogPosition::default(),
            checkpoint: None,
            log_reached: 0,
            features: Features::empty(),
            spills: None,
            ..first
        };
        superblock.tags.push(tag);
        Member::format(&device, &superblock).await?;

        // 3. Device 0 lists the tag.
        self.owner.update_superblock(|first| first.tags.push(tag)).await?;

        // The device comes before its space, since any thread may write to that space at once.
        store.devices.write().unwrap().push(device);
        let data_area = superblock.first_data_block()..superblock.device_blocks;
        store.space.add_device(data_area, true);
        Ok(())
    }

    /// Fails if a device belongs to another store, or is one of this store's members. It was blank when it was
    /// checked, but it may be a second name for a device that has been formatted since.
    async fn require_no_member(&self, device: &D, member_count: usize) -> Result<(), OpenError> {
        let Some(Member { superblock, .. }) = Member::read(device).await? else {
            return Ok(());
        };
        if superblock.store_id != self.owner.store.id {
            return Err(OpenError::Foreign {
                device: members::name(device),
                other: self.owner.disks.name(0),
            });
        }
        if superblock.device_index < member_count {
            return Err(OpenError::Duplicate {
                device: members::name(device),
                other: self.owner.disks.name(superblock.device_index),
            });
        }
        Ok(())
    }
}
