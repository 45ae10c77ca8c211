//! How far a GET reads ahead.
//!
//! To keep a link busy, the reads in flight must hold what the link sends while the drive answers one. That latency is
//! taken from each GET's first read, since the later ones also wait behind their own kind: following those would
//! deepen the queue for ever on a drive that is slower than the link.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use kantele_runtime::BufferPool;

const READS_MIN: usize = 4;
/// A drive's latency varies from read to read.
const HEADROOM: f64 = 2.0;
/// A longer sample counts as this, so that one stall is soon forgotten.
const LATENCY_MAX: Duration = Duration::from_millis(100);

/// What the downloads of one thread share.
pub(crate) struct Pacer {
    buffer_bytes: usize,
    /// For all downloads together: half of the pool.
    reads_max: usize,
    /// A moving average.
    drive_latency: Cell<Option<Duration>>,
    downloads: Cell<usize>,
}

impl Pacer {
    pub fn new(pool: &BufferPool) -> Rc<Self> {
        let buffer_bytes = pool.buffer_bytes();
        let reads_max = pool.region().bytes() / buffer_bytes / 2;
        Rc::new(Self { buffer_bytes, reads_max, drive_latency: Cell::new(None), downloads: Cell::new(0) })
    }

    pub fn begin(self: &Rc<Self>, link_bytes_per_second: f64) -> Pace {
        self.downloads.update(|count| count + 1);
        Pace { pacer: self.clone(), link_bytes_per_second }
    }
}

/// One download's part in its thread's pacing.
pub struct Pace {
    pacer: Rc<Pacer>,
    link_bytes_per_second: f64,
}

impl Pace {
    /// Takes the time that the download waited for its first bytes.
    pub fn note_first_read(&self, latency: Duration) {
        let sample = latency.min(LATENCY_MAX);
        self.pacer.drive_latency.update(|average| Some((average.unwrap_or(sample) * 3 + sample) / 4));
    }

    /// How many buffers the download should have the drive fill at once.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    pub fn reads_in_flight(&self) -> usize {
        let Pacer { buffer_bytes, reads_max, drive_latency, downloads } = &*self.pacer;
        let latency = drive_latency.get().unwrap_or_default();
        let bytes = (HEADROOM * self.link_bytes_per_second * latency.as_secs_f64()) as usize;
        let share = reads_max / downloads.get();
        bytes.div_ceil(*buffer_bytes).min(share).max(READS_MIN)
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        self.pacer.downloads.update(|count| count - 1);
    }
}

#[cfg(test)]
mod tests {
    use kantele_runtime::Region;

    use super::*;

    /// 400 Gb/s.
    const LINK: f64 = 50e9;

    fn pacer() -> Rc<Pacer> {
        Pacer::new(&BufferPool::new(Region::heap(64 << 20).unwrap(), 256 << 10))
    }

    #[test]
    fn the_depth_follows_the_drives_latency_up_and_down() {
        let pace = pacer().begin(LINK);
        assert_eq!(pace.reads_in_flight(), 4);
        for (microseconds, reads) in [(100, 39), (200, 77), (30_000_000, 128), (5, 4)] {
            for _ in 0..50 {
                pace.note_first_read(Duration::from_micros(microseconds));
            }
            assert_eq!(pace.reads_in_flight(), reads, "at {microseconds} us");
        }
    }

    #[test]
    fn downloads_share_half_of_the_pool() {
        let pacer = pacer();
        let pace = pacer.begin(LINK);
        pace.note_first_read(Duration::from_millis(1));
        for (count, reads) in [(7, 16), (63, 4), (0, 128)] {
            let _others: Vec<_> = (0..count).map(|_| pacer.begin(LINK)).collect();
            assert_eq!(pace.reads_in_flight(), reads);
        }
    }
}
