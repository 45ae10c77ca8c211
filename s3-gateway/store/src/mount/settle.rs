//! A mount's crash protocol: the writes that make every later mount come to the same verdict about the log's end.
//!
//! A crash can leave a last batch that one read accepts and the next does not, since the legs of a mirror may differ.
//! And the mount may itself be cut short at any write. `docs/store-format.md` numbers the steps as they are here.

use kantele_runtime::Device;

use super::load::Loaded;
use crate::disks::members::{self, name};
use crate::disks::{Barrier, Disks, unmap};
use crate::error::Error;

impl<D: Device> Loaded<D> {
    /// Makes what this mount has read what every later mount reads, and begins a new epoch.
    pub async fn make_verdict_stick(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        // After a killed process, what was read may be only in a cache.
        disks.flush(Barrier::BeforeMount, 0..self.members.len()).await?;

        // 1. The next mount may see another copy of the superblock, or another leg. It must follow the same epoch.
        members::write_superblock(disks, 0, &self.superblock, self.members[0].weaker_copy).await?;

        // 2. Nothing may pass for a further batch. And step 3 may garble an acknowledged batch, so that needs a copy.
        self.make_room_to_settle(disks).await?;
        self.journal.close_off_end(disks, self.tail.as_mut()).await?;

        // 3. Every leg gets the last batch, in its place.
        if let Some(tail) = self.tail.take() {
            self.journal.rewrite_tail(disks, tail).await?;
        }

        // 4. The new epoch voids the copy of step 2.
        self.begin_epoch(disks).await
    }

    /// On a full host, the room for the mount's writes comes from the store's own free space and old log.
    async fn make_room_to_settle(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        let tail = self.tail.as_ref();
        match self.journal.provision_settling(disks, tail).await {
            Err(error) if error.is_host_full() => self.space.health.note_failure(&error),
            outcome => return outcome,
        }
        unmap::all_if_host_is_full(disks, &self.space).await;
        let old_log = self.journal.unused(self.superblock.log_start, tail);
        disks.unmap(&old_log, ()).await?;
        self.journal.provision_settling(disks, tail).await
    }

    /// Writes both copies of every device's superblock, and those of device 0 with the new epoch.
    async fn begin_epoch(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        self.superblock.epoch += 1;
        self.superblock.generation += 1;
        self.superblock.log_reached = self.journal.reached();
        self.superblock.is_trimmed = false;
        self.superblock.tags = self.members.iter().map(|member| member.superblock.own_tag()).collect();

        // Device 0 comes last, since it may now list a device for the first time.
        for (index, member) in self.members.iter().enumerate().rev() {
            if !member.copies_agree {
                let device = name(&member.device);
                log::warn!("repairing a stale or damaged superblock copy on bdev {device:?}");
            }
            let superblock = match index {
                0 => &self.superblock,
                _ => &member.superblock,
            };
            members::write_superblock(disks, index, superblock, member.weaker_copy).await?;
        }
        Ok(())
    }
}
