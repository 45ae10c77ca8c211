//! Waiting for room. The store is called full only when nothing that is under way would make room.

use std::sync::atomic::Ordering;

use kantele_runtime::Device;

use super::handle::Store;
use crate::error::Error;
use crate::slice::Slice;
use crate::space::Shortage;

/// The first wait may be for a checkpoint that began before the deletes that make room.
const CHECKPOINT_WAITS_MAX: usize = 2;
/// Whoever waits pauses the unmapping, so only a host that is full can make it wait again.
const UNMAP_WAITS_MAX: usize = 16;
/// A sweep leaves no litter, so only further deletes can make a caller sweep again.
const SWEEPS_MAX: usize = 16;
/// Others may have evicted what there was, and written more since.
const VAIN_EVICTIONS_MAX: usize = 4;
/// Whoever waits pauses the spilling, so only a spill that was under way can make it wait again.
const SPILL_WAITS_MAX: usize = 8;

/// How often one attempt to get room has waited so far, for each thing that can make room.
#[derive(Default)]
pub(super) struct Waits {
    checkpoints: usize,
    unmaps: usize,
    sweeps: usize,
    spills: usize,
    vain_evictions: usize,
    /// Whether the last wait was for an eviction, whose room may not be free yet.
    has_just_evicted: bool,
}

impl<D: Device> Store<D> {
    /// Repeats an attempt to take space, until it succeeds or there is nothing left to wait for.
    pub(super) async fn with_room<T>(&self, attempt: impl AsyncFn() -> Result<T, Shortage>) -> Result<T, Error> {
        let mut waits = Waits::default();
        loop {
            match attempt().await {
                Ok(result) => return Ok(result),
                Err(shortage) => self.wait_out(shortage, &mut waits).await?,
            }
        }
    }

    /// Returns once another attempt is worth making, or fails with the reason why none is.
    pub(super) async fn wait_out(&self, shortage: Shortage, waits: &mut Waits) -> Result<(), Error> {
        let space = &self.shared.space;
        match shortage {
            Shortage::Lasting(error) => return Err(error),
            Shortage::UntilEvicted {
                is_checkpoint_running, ..
            } if waits.has_just_evicted => {
                waits.has_just_evicted = false;
                space.litter.sweep(&mut Slice::default()).await;
                // A checkpoint pins what was there when it began, and evicting more would not help.
                if is_checkpoint_running {
                    self.shared.checkpoint_waits.fetch_add(1, Ordering::Relaxed);
                    self.wait_for_checkpoint().await?;
                }
            }
            Shortage::UntilEvicted { bytes, .. } if waits.vain_evictions < VAIN_EVICTIONS_MAX => {
                match self.shared.queues.evict(bytes).await {
                    // There is no limit on these: each one empties the caches further, or lets another write go on.
                    Ok(()) => *waits = Waits::default(),
                    Err(Error::Full) => waits.vain_evictions += 1,
                    Err(error) => return Err(error),
                }
                waits.has_just_evicted = true;
            }
            Shortage::UntilSpillsAreGone | Shortage::UntilEvicted { has_spills: true, .. }
                if waits.spills < SPILL_WAITS_MAX =>
            {
                waits.spills += 1;
                self.wait_for_checkpoint().await?;
            }
            Shortage::UntilSwept if waits.sweeps < SWEEPS_MAX => {
                waits.sweeps += 1;
                space.litter.sweep(&mut Slice::default()).await;
            }
            Shortage::UntilCheckpoint | Shortage::UntilCheckpointFits(_)
                if waits.checkpoints < CHECKPOINT_WAITS_MAX =>
            {
                waits.checkpoints += 1;
                self.wait_for_checkpoint().await?;
            }
            Shortage::UntilUnmapped if waits.unmaps < UNMAP_WAITS_MAX => {
                waits.unmaps += 1;
                // The turn is free once the batch that is being unmapped is back.
                let _turn = space.unmap_turn.lock().await;
            }
            Shortage::UntilCheckpointFits(cause) => return Err(cause),
            _ => {
                // Checkpoints that others had started may have failed, and then it is the host that is full.
                space.health.require_last_checkpoint()?;
                return Err(Error::Full);
            }
        }
        Ok(())
    }
}
