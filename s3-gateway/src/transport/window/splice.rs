//! Joining the bytes of several windows into what the store takes: whole chunks, except at the payload's end.
//!
//! Invariants:
//! - Less than a chunk is carried from one buffer to the next, on the heap. So no buffer is held while another is waited
//!   for.

use kantele_store::limits::CHUNK_BYTES;

#[derive(Default)]
pub struct Splice {
    carried: Vec<u8>,
}

impl Splice {
    /// Puts the carried bytes in front of the `filled` bytes of a buffer, and carries on with those that cannot be
    /// written yet. `remaining` is what the store has not been given. Returns how much of the buffer is to be written.
    pub fn join(&mut self, buffer: &mut [u8], filled: usize, remaining: u64) -> usize {
        let carried = self.carried.len();
        let mut writable = buffer.len().min(carried + filled);
        if (writable as u64) < remaining {
            writable -= writable % CHUNK_BYTES;
        }
        if writable == 0 {
            self.carried.extend_from_slice(&buffer[..filled]);
            return 0;
        }
        let kept = writable - carried;
        let left_over = buffer[kept..filled].to_vec();
        if carried > 0 {
            buffer.copy_within(..kept, carried);
            buffer[..carried].copy_from_slice(&self.carried);
        }
        self.carried = left_over;
        debug_assert!(self.carried.len() < CHUNK_BYTES);
        writable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_pieces_come_out_as_the_same_bytes_in_whole_chunks() {
        const BUFFER_BYTES: usize = 2 * CHUNK_BYTES;
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..300 {
            let mut payload = vec![0; random.usize(..5 * CHUNK_BYTES)];
            random.fill(&mut payload);
            let mut unread = &payload[..];
            let mut splice = Splice::default();
            let mut written = Vec::new();
            while written.len() < payload.len() {
                assert!(written.len().is_multiple_of(CHUNK_BYTES));
                let sizes = [1, CHUNK_BYTES, BUFFER_BYTES, random.usize(1..BUFFER_BYTES)];
                let filled = random.choice(sizes).unwrap().min(unread.len());
                let mut buffer = vec![0xee; BUFFER_BYTES];
                buffer[..filled].copy_from_slice(unread.split_off(..filled).unwrap());
                let writable = splice.join(&mut buffer, filled, (payload.len() - written.len()) as u64);
                written.extend_from_slice(&buffer[..writable]);
            }
            assert!(written == payload);
        }
    }
}
