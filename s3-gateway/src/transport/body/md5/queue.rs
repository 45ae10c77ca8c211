//! The thread's queue of buffers that wait to be hashed, and the task that hashes several of them at once.
//!
//! Invariants:
//! - The hashing task runs exactly while the queue has jobs.
//! - A job owns its buffer, so the queue is no longer than the pool has buffers, and the buffer of an upload that has
//!   gone is freed when its job ends.
//! - Waiting for empty lanes to fill costs a job no more turns than it has steps.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use futures_channel::oneshot;
use kantele_runtime::{Buffer, spawn, yield_now};

use super::lanes::{self, Block, LANES, State};

/// How many blocks of each job one step hashes, which takes 15 to 25 us.
const STEP_BLOCKS: usize = 128;
/// The most steps that the task takes before it lets other tasks run.
const STEPS_PER_TURN_MAX: usize = 4;

thread_local! {
    static JOBS: RefCell<VecDeque<Job>> = const { RefCell::new(VecDeque::new()) };
    static OPEN_STREAMS: Cell<usize> = const { Cell::new(0) };
}

/// Counts a stream among those from which this thread can expect jobs.
pub struct OpenStream(PhantomData<*const ()>);

impl OpenStream {
    pub fn new() -> Self {
        OPEN_STREAMS.set(OPEN_STREAMS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        OPEN_STREAMS.set(OPEN_STREAMS.get() - 1);
    }
}

/// What a job gives back when its blocks have been hashed.
pub struct Hashed {
    pub state: State,
    pub buffer: Buffer,
}

struct Job {
    state: State,
    buffer: Buffer,
    /// The blocks of the buffer that have not been hashed yet.
    remaining: Range<usize>,
    /// For how many more turns the job may wait for others to join it.
    patience: usize,
    done: oneshot::Sender<Hashed>,
}

impl Job {
    fn next_blocks(&self, count: usize) -> &[Block] {
        let (blocks, _) = self.buffer.as_chunks();
        &blocks[self.remaining.start..][..count]
    }

    fn finish(self) {
        let hashed = Hashed {
            state: self.state,
            buffer: self.buffer,
        };
        // This fails if the upload has gone, and then frees the buffer.
        let _ = self.done.send(hashed);
    }
}

/// Folds the first `blocks` blocks of a buffer into a state, together with whatever else this thread has to hash.
pub async fn hash(state: State, buffer: Buffer, blocks: usize) -> Hashed {
    let (done, hashed) = oneshot::channel();
    let job = Job {
        state,
        buffer,
        remaining: 0..blocks,
        patience: blocks / STEP_BLOCKS,
        done,
    };
    let is_task_running = !JOBS.with_borrow(VecDeque::is_empty);
    JOBS.with_borrow_mut(|jobs| jobs.push_back(job));
    if !is_task_running {
        spawn(hash_until_queue_is_empty()).detach();
    }
    hashed.await.expect("every job is finished")
}

async fn hash_until_queue_is_empty() {
    loop {
        JOBS.with_borrow_mut(take_turn);
        if JOBS.with_borrow(VecDeque::is_empty) {
            return;
        }
        yield_now().await;
    }
}

fn take_turn(jobs: &mut VecDeque<Job>) {
    debug_assert!(!jobs.is_empty(), "the task runs only while there are jobs");
    // A step takes as long with empty lanes. While other streams fill their buffers, the thread loses nothing by waiting.
    let expects_more = jobs.len() < OPEN_STREAMS.get().min(LANES);
    if expects_more && jobs.iter().all(|job| job.patience > 0) {
        for job in jobs {
            job.patience -= 1;
        }
        return;
    }
    // More uploads take more turns to fill their buffers, so they get more steps in each turn.
    let steps = jobs.len().div_ceil(LANES / 4).min(STEPS_PER_TURN_MAX);
    for _ in 0..steps {
        step(jobs);
    }
}

/// Hashes the same number of blocks of each job at the queue's front. Jobs that have more blocks go to its back.
fn step(jobs: &mut VecDeque<Job>) {
    let lanes_used = jobs.len().min(LANES);
    let Some(fewest_remaining) = jobs.range(..lanes_used).map(|job| job.remaining.len()).min() else {
        return;
    };
    let blocks = fewest_remaining.min(STEP_BLOCKS);

    // Every lane needs an input, so spare lanes repeat the work of others.
    let job_in = |lane: usize| &jobs[lane % lanes_used];
    let mut states: [State; LANES] = std::array::from_fn(|lane| job_in(lane).state);
    let inputs = std::array::from_fn(|lane| job_in(lane).next_blocks(blocks));
    lanes::compress_many(&mut states, inputs, lanes_used);

    for &state in &states[..lanes_used] {
        let mut job = jobs.pop_front().expect("each lane that is used has a job");
        job.state = state;
        job.remaining.start += blocks;
        if job.remaining.is_empty() {
            job.finish();
        } else {
            jobs.push_back(job);
        }
    }
}
