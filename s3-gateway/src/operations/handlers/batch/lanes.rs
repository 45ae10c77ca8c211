//! Moving the values of a batch through windows, several at a time.
//!
//! Invariants:
//! - Once the request has failed, no value begins. Those that have begun run to their end, so that nothing touches the
//!   client's memory after the answer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use kantele_runtime::{Device, to_usize};

use super::items::Item;
use crate::context::Context;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Code, Result, S3Error};
use crate::transport::window::{Failure, Memories};

/// Each lane by verbs takes a queue pair.
const VERBS_LANES: usize = 8;
const SHM_LANES: usize = 16;
/// What the lanes of a store in RAM move together. More would leave the processor's cache before it is checksummed.
const RAM_BYTES_AT_ONCE: usize = 256 << 10;
/// Other tasks run once the lanes have taken this long.
const TURN_TIME: Duration = Duration::from_micros(100);

fn lane_count<D: Device>(context: &Context<'_, D>, memories: &Memories, items: &[Item<'_>]) -> usize {
    if !memories.are_shared_memory() {
        return VERBS_LANES;
    }
    if !context.local.is_in_ram() {
        return SHM_LANES;
    }
    let bytes = items.iter().fold(0, |sum, item| item.bytes.saturating_add(sum));
    let mean_bytes = to_usize(bytes) / items.len().max(1);
    (RAM_BYTES_AT_ONCE / mean_bytes.max(1)).clamp(1, SHM_LANES)
}

/// Whether a failure of one value is the request's: the way to the client is lost, or a device may keep its memory.
fn is_of_request(error: &S3Error) -> bool {
    matches!(error.code, Code::RDMATransferFailed | Code::ServiceUnavailable)
}

/// Runs `transfer` with the index of each item, and returns the results in the items' order.
pub async fn transfer_each<D: Device, T>(
    context: &Context<'_, D>,
    memories: &Memories,
    items: &[Item<'_>],
    transfer: impl AsyncFn(usize) -> Result<T, Failure>,
) -> Result<impl Iterator<Item = Result<T>>, Failure> {
    let next_index = Cell::new(0);
    let results: Vec<_> = items.iter().map(|_| Cell::new(None)).collect();
    let failure_of_request = RefCell::new(None);
    let lane = async || {
        let mut count = 0;
        while next_index.get() < items.len() {
            let index = next_index.replace(next_index.get() + 1);
            match transfer(index).await {
                Ok(value) => results[index].set(Some(Ok(value))),
                Err(Failure::Error(error)) if !is_of_request(&error) => results[index].set(Some(Err(error))),
                Err(failure) => {
                    next_index.set(items.len());
                    note(&mut failure_of_request.borrow_mut(), failure);
                }
            }
            // A value that fails at once has waited for nothing.
            pace(count).await;
            count += 1;
        }
    };
    let lanes = lane_count(context, memories, items).min(items.len());
    run_in_turns((0..lanes).map(|_| Box::pin(lane())).collect()).await;

    match failure_of_request.into_inner() {
        Some(failure) => Err(failure),
        None => Ok(results.into_iter().map(|result| result.take().expect("each has run"))),
    }
}

/// Keeps the first failure, unless a later one is a 503. Only that tells the client that its memory may still be in use.
fn note(kept: &mut Option<Failure>, failure: Failure) {
    let is_503 = matches!(&failure, Failure::Error(error) if error.code == Code::ServiceUnavailable);
    if kept.is_none() || is_503 {
        *kept = Some(failure);
    }
}

/// Runs futures side by side, and lets other tasks run when a round through them takes long.
async fn run_in_turns<F: Future<Output = ()> + Unpin>(mut lanes: VecDeque<F>) {
    // The lanes at the front that this round has yet to poll.
    let mut left_in_round = 0;
    poll_fn(|context| {
        let was_cut_short = left_in_round > 0;
        if !was_cut_short {
            left_in_round = lanes.len();
        }
        let began = Instant::now();
        while left_in_round > 0 && began.elapsed() < TURN_TIME {
            left_in_round -= 1;
            let mut lane = lanes.pop_front().expect("the round has no more than there are");
            if lane.poll_unpin(context).is_pending() {
                lanes.push_back(lane);
            }
        }
        if lanes.is_empty() {
            return Poll::Ready(());
        }
        // A lane of the round's first part may have been woken meanwhile, so another round follows one that was cut.
        if left_in_round > 0 || was_cut_short {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await;
}
