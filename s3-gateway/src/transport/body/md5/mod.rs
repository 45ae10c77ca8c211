//! MD5 of many uploads at once. One stream cannot be made faster, but sixteen take little longer than one (`lanes`). So a
//! thread's uploads put their buffers in a `queue`, from which one task hashes several at a time.
//!
//! Invariants:
//! - Only a stream's last update may end in the middle of a block. So every update starts at the start of a block.

mod lanes;
mod queue;

use kantele_runtime::Buffer;
use md5::block_api::compress;

use self::lanes::{Block, State};

const BLOCK_BYTES: usize = size_of::<Block>();
const INITIAL_STATE: State = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476];
/// A stream is padded with this byte, then with zeros, and ends in its length in bits.
const PADDING_START: u8 = 0x80;
const LENGTH_BYTES: usize = size_of::<u64>();

/// The MD5 of one stream, as far as the stream has come.
pub struct Md5 {
    state: State,
    /// The length of the stream so far, with its tail.
    bytes: u64,
    /// The bytes behind the last whole block.
    tail: Vec<u8>,
    _open: queue::OpenStream,
}

impl Md5 {
    pub fn new() -> Self {
        Self {
            state: INITIAL_STATE,
            bytes: 0,
            tail: Vec::new(),
            _open: queue::OpenStream::new(),
        }
    }

    /// Hashes more of the stream, at once and by itself.
    pub fn update(&mut self, bytes: &[u8]) {
        assert!(self.tail.is_empty(), "only the last update may end in mid-block");
        let (blocks, tail) = bytes.as_chunks();
        compress(&mut self.state, blocks);
        self.bytes += bytes.len() as u64;
        self.tail = tail.into();
    }

    /// Hashes the first `bytes` bytes of a buffer together with other streams, and gives the buffer back.
    ///
    /// If the future is dropped, the stream lacks these bytes, and is only good for dropping too.
    pub async fn update_with_others(&mut self, buffer: Buffer, bytes: usize) -> Buffer {
        assert!(self.tail.is_empty(), "only the last update may end in mid-block");
        let blocks = bytes / BLOCK_BYTES;
        let bytes_in_blocks = blocks * BLOCK_BYTES;
        let hashed = queue::hash(self.state, buffer, blocks).await;
        self.state = hashed.state;
        self.bytes += bytes_in_blocks as u64;
        self.update(&hashed.buffer[bytes_in_blocks..bytes]);
        hashed.buffer
    }

    /// Pads the stream, and returns its digest.
    pub fn finish(mut self) -> [u8; 16] {
        let tail_bytes = self.tail.len();
        let padded_bytes = (tail_bytes + 1 + LENGTH_BYTES).next_multiple_of(BLOCK_BYTES);
        let mut room = [0; 2 * BLOCK_BYTES];
        let padded = &mut room[..padded_bytes];
        padded[..tail_bytes].copy_from_slice(&self.tail);
        padded[tail_bytes] = PADDING_START;
        let stream_bits = self.bytes * 8;
        padded[padded_bytes - LENGTH_BYTES..].copy_from_slice(&stream_bits.to_le_bytes());

        let (blocks, _) = padded.as_chunks();
        compress(&mut self.state, blocks);
        let words = self.state.map(u32::to_le_bytes);
        words.as_flattened().try_into().expect("four words have 16 bytes")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;
    use kantele_runtime::{BufferPool, Executor, Region, spawn};
    use md5::Digest;

    use super::*;

    const BUFFER_BYTES: usize = 16 << 10;
    const BUFFERS: usize = 40;

    async fn compare_with_the_crate(pool: BufferPool, data: Vec<u8>) {
        let mut md5 = Md5::new();
        for piece in data.chunks(BUFFER_BYTES) {
            let mut buffer = pool.acquire().await.unwrap();
            buffer[..piece.len()].copy_from_slice(piece);
            md5.update_with_others(buffer, piece.len()).await;
        }
        assert_eq!(md5.finish(), md5::Md5::digest(&data)[..], "{} bytes", data.len());
    }

    /// Random data of `extra_bytes` more than a whole number of blocks. That number is often zero.
    fn random_data(random: &mut fastrand::Rng, extra_bytes: usize) -> Vec<u8> {
        let blocks = random.usize(..3) * random.usize(..500);
        let mut data = vec![0; blocks * BLOCK_BYTES + extra_bytes];
        random.fill(&mut data);
        data
    }

    #[test]
    fn streams_of_any_length_and_number_agree_with_the_crate_and_dropped_ones_leak_nothing() {
        Executor::new().unwrap().block_on(async {
            let pool = BufferPool::new(Region::heap(BUFFERS * BUFFER_BYTES).unwrap(), BUFFER_BYTES);
            let mut random = fastrand::Rng::with_seed(6);
            for stream_count in [1, 2, 7, 8, 9, 16, 17, 130] {
                let dropped_in_the_queue = compare_with_the_crate(pool.clone(), vec![0; 5000]);
                assert!(dropped_in_the_queue.now_or_never().is_none());

                let mut streams = Vec::new();
                for extra_bytes in 0..stream_count {
                    let data = random_data(&mut random, extra_bytes);
                    streams.push(spawn(compare_with_the_crate(pool.clone(), data)));
                }
                join_all(streams).await;
            }
            assert_eq!(pool.available(), BUFFERS);
        });
    }
}
