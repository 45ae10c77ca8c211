//! Freeing that is too much work for a destructor, such as that of an object of 10,000 parts.
//!
//! The last holder of a content frees it, and that may be any task on any thread. So the holder leaves a large one
//! here, and a task that can yield sweeps it up in slices.
//!
//! Invariants:
//! - Litter is kept only while a [`Sweeper`] exists. Litter holds the `Space` that holds this list, so it would
//!   otherwise never be freed.
//! - No step of freeing runs under the list's lock, since a step may leave further litter.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};

use crate::slice::{Slice, Work};

/// Something to be freed. Each step of the iterator frees a little of it, and says how much work that was.
type Heap = Box<dyn Iterator<Item = Work> + Send>;

#[derive(Default)]
struct State {
    heaps: Vec<Heap>,
    /// The heaps that are out of the list while some thread frees a step of each.
    heaps_in_hand: usize,
    sweepers: usize,
    /// Wakes the sweeper when there is litter again.
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Litter {
    state: Mutex<State>,
}

impl Litter {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock has panicked")
    }

    /// Leaves something to be freed step by step. Dropping `steps` must free all that is left of it.
    pub fn leave(&self, steps: impl Iterator<Item = Work> + Send + 'static) {
        let mut state = self.state();
        if state.sweepers == 0 {
            drop(state);
            drop(steps);
            return;
        }
        state.heaps.push(Box::new(steps));
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Whether all that was left here has been freed.
    pub fn is_empty(&self) -> bool {
        let state = self.state();
        state.heaps.is_empty() && state.heaps_in_hand == 0
    }

    /// Frees all litter. Any task may do so, such as one that needs the space, and it may stop at any await.
    pub async fn sweep(&self, slice: &mut Slice) {
        while let Some(work) = self.take_step() {
            slice.spend(work).await;
        }
    }

    /// Frees a little, and returns how much work that was. Returns nothing once all litter is freed.
    fn take_step(&self) -> Option<Work> {
        let mut state = self.state();
        let Some(mut heap) = state.heaps.pop() else {
            // If another thread has a heap in hand, the caller yields and looks again.
            return (state.heaps_in_hand > 0).then_some(Work::WHOLE_SLICE);
        };
        state.heaps_in_hand += 1;
        drop(state);

        let step = heap.next();

        let mut state = self.state();
        state.heaps_in_hand -= 1;
        if step.is_some() && state.sweepers > 0 {
            state.heaps.push(heap);
        }
        drop(state);
        Some(step.unwrap_or(Work::VISIT))
    }
}

/// The promise that litter is swept up. Without one, everything is freed at once by its last holder.
pub struct Sweeper(Arc<Litter>);

impl Sweeper {
    pub fn new(litter: Arc<Litter>) -> Self {
        litter.state().sweepers += 1;
        Self(litter)
    }

    /// Sweeps whenever there is litter. It never ends, and only one sweeper runs it.
    pub async fn run(&self) {
        loop {
            self.wait_for_litter().await;
            self.0.sweep(&mut Slice::default()).await;
        }
    }

    async fn wait_for_litter(&self) {
        std::future::poll_fn(|context| {
            let mut state = self.0.state();
            if !state.heaps.is_empty() || state.heaps_in_hand > 0 {
                return Poll::Ready(());
            }
            state.waker = Some(context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.sweepers -= 1;
        if state.sweepers == 0 {
            let left_over = std::mem::take(&mut state.heaps);
            drop(state);
            drop(left_over);
        }
    }
}
