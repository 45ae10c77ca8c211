//! MD5 of many uploads at once. One stream cannot be made faster, but eight take little longer than one, so a thread's
//! uploads queue their buffers, and a task hashes a step of several on each turn.

mod lanes;

use std::cell::RefCell;
use std::collections::VecDeque;

use futures_channel::oneshot;
use kantele_runtime::{Buffer, spawn, yield_now};
use md5::block_api::compress;

use self::lanes::{Block, LANES, State};

const BLOCK_BYTES: usize = size_of::<Block>();
/// A step takes about 15 us. With short ones, most uploads are in the queue most of the time.
const STEP_BLOCKS: usize = 128;
const INITIAL: State = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476];

struct Job {
    state: State,
    buffer: Buffer,
    blocks: std::ops::Range<usize>,
    done: oneshot::Sender<(State, Buffer)>,
}

thread_local! {
    /// No longer than the pool has buffers. Its task runs for as long as it is not empty.
    static JOBS: RefCell<VecDeque<Job>> = const { RefCell::new(VecDeque::new()) };
}

/// Returns whether jobs are left.
fn step(jobs: &mut VecDeque<Job>) -> bool {
    // More uploads take more turns to fill their buffers, so they get more steps in each.
    for _ in 0..jobs.len().div_ceil(LANES).min(4) {
        let count = jobs.len().min(LANES);
        let Some(blocks) = jobs.range(..count).map(|job| job.blocks.len().min(STEP_BLOCKS)).min() else {
            break;
        };
        let mut states: [State; LANES] = std::array::from_fn(|lane| jobs[lane % count].state);
        let inputs = std::array::from_fn(|lane| {
            let Job {
                buffer, blocks: range, ..
            } = &jobs[lane % count];
            &buffer.as_chunks().0[range.start..][..blocks]
        });
        lanes::compress_many(&mut states, inputs, count);
        for state in &states[..count] {
            let mut job = jobs.pop_front().expect("it has been counted");
            (job.state, job.blocks.start) = (*state, job.blocks.start + blocks);
            if job.blocks.is_empty() {
                drop(job.done.send((job.state, job.buffer)))
            } else {
                jobs.push_back(job)
            }
        }
    }
    !jobs.is_empty()
}

/// Only the last update may end in mid-block.
pub struct Md5 {
    state: State,
    bytes: u64,
    tail: Vec<u8>,
}

impl Md5 {
    pub fn new() -> Self {
        Self {
            state: INITIAL,
            bytes: 0,
            tail: Vec::new(),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        assert!(self.tail.is_empty());
        let (blocks, tail) = bytes.as_chunks();
        compress(&mut self.state, blocks);
        (self.bytes, self.tail) = (self.bytes + bytes.len() as u64, tail.into());
    }

    /// With the start of a buffer. If the future is dropped, this is only good for dropping too.
    pub async fn update_with_others(&mut self, mut buffer: Buffer, bytes: usize) -> Buffer {
        assert!(self.tail.is_empty());
        let (blocks, (done, hashed)) = (bytes / BLOCK_BYTES, oneshot::channel());
        if JOBS.with_borrow(VecDeque::is_empty) {
            spawn(async {
                while JOBS.with_borrow_mut(step) {
                    yield_now().await;
                }
            })
            .detach();
        }
        JOBS.with_borrow_mut(|jobs| {
            jobs.push_back(Job {
                state: self.state,
                buffer,
                blocks: 0..blocks,
                done,
            })
        });
        (self.state, buffer) = hashed.await.expect("every job is finished");
        self.bytes += (blocks * BLOCK_BYTES) as u64;
        self.update(&buffer[blocks * BLOCK_BYTES..bytes]);
        buffer
    }

    pub fn finish(mut self) -> [u8; 16] {
        let (mut last, used) = ([0; 2 * BLOCK_BYTES], self.tail.len());
        let end = (used + 9).next_multiple_of(BLOCK_BYTES);
        last[..used].copy_from_slice(&self.tail);
        last[used] = 0x80;
        last[end - 8..end].copy_from_slice(&(self.bytes * 8).to_le_bytes());
        compress(&mut self.state, last[..end].as_chunks().0);
        self.state
            .map(u32::to_le_bytes)
            .as_flattened()
            .try_into()
            .expect("it has 16 bytes")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use kantele_runtime::{BufferPool, Executor, Region};
    use md5::Digest;

    use super::*;

    const BUFFER_BYTES: usize = 16 << 10;

    async fn digest(pool: BufferPool, data: Vec<u8>) {
        let mut md5 = Md5::new();
        for piece in data.chunks(BUFFER_BYTES) {
            let mut buffer = pool.acquire().await.unwrap();
            buffer[..piece.len()].copy_from_slice(piece);
            md5.update_with_others(buffer, piece.len()).await;
        }
        assert_eq!(md5.finish(), md5::Md5::digest(&data)[..], "{} bytes", data.len());
    }

    #[test]
    fn streams_of_any_length_and_number_agree_with_the_crate_and_dropped_ones_leak_nothing() {
        Executor::new().unwrap().block_on(async {
            let pool = BufferPool::new(Region::heap(40 * BUFFER_BYTES).unwrap(), BUFFER_BYTES);
            let mut random = fastrand::Rng::with_seed(6);
            for streams in [1, 2, 7, 8, 9, 130] {
                digest(pool.clone(), vec![0; 5000]).now_or_never();
                let mut data = |index| {
                    (0..index + random.usize(..3) * 64 * random.usize(..500))
                        .map(|_| random.u8(..))
                        .collect()
                };
                futures_util::future::join_all((0..streams).map(|index| spawn(digest(pool.clone(), data(index)))))
                    .await;
            }
            assert_eq!(pool.available(), 40);
        });
    }
}
