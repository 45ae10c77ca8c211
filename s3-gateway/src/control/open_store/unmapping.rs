//! The chore that tells the devices which space has been freed, so that drives are trimmed and files shrink.

use std::time::{Duration, Instant};

use kantele_runtime::{Device, sleep};
use kantele_store::{Error as StoreError, LocalStore};

use crate::state::GatewayState;

/// Space is unmapped when it has been free for one or two rounds.
const ROUND: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub async fn unmap_freed_space<D: Device>(state: &GatewayState<D>, local: &LocalStore<D>) {
    loop {
        sleep(ROUND).await;
        local.begin_unmap_round();
        let is_enabled = state.settings().options.unmap_freed_space;
        if is_enabled {
            // The device logs its own errors, and the only harm is that some space is not trimmed.
            let _ = unmap_for_a_round(local).await;
        }
    }
}

/// Unmaps batches of space until none is left, or the round is over.
async fn unmap_for_a_round<D: Device>(local: &LocalStore<D>) -> Result<(), StoreError> {
    let round_end = Instant::now() + ROUND;
    while Instant::now() < round_end {
        let batch_began = Instant::now();
        let found_space = local.unmap_batch().await?;
        if !found_space {
            break;
        }
        // A rest as long as the batch leaves at least half of the devices' time to requests.
        sleep(batch_began.elapsed()).await;
    }
    Ok(())
}
