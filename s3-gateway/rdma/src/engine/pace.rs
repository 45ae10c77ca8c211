//! How many buffers a GET has in flight, at the drives and on the wire.
//!
//! To keep a link busy, the reads in flight must hold what the link sends while the drive answers one. That latency is
//! taken from each GET's first read, since the later ones also wait behind their own kind: following those would
//! deepen the queue for ever on a drive that is slower than the link.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use kantele_runtime::BufferPool;

use crate::verbs::QueuePair;

/// What every transfer may have in each of the two places. Until its peer has answered, it has no more.
pub(crate) const DEPTH_MIN: usize = 4;
/// With buffers of 256 KiB, that is 84 us at 400 Gb/s: about one turn of a busy reactor.
const WRITES_MAX: usize = QueuePair::DEPTH as usize;
/// The downloads of a thread divide this. Many shallow ones keep a link as busy as a deep one.
const WRITES_SHARED: usize = 2 * WRITES_MAX;
/// A drive's latency varies from read to read.
const HEADROOM: f64 = 2.0;
/// A longer sample counts as this, so that one stall is soon forgotten.
const LATENCY_MAX: Duration = Duration::from_millis(100);

/// What the downloads of one thread share.
pub(crate) struct Pacer {
    buffer_bytes: usize,
    /// Reads beyond [`DEPTH_MIN`], for all downloads together: half of the pool.
    extra_reads_max: usize,
    /// Those of them that no download has been granted. One that has stalled keeps its grant.
    extra_reads_free: Cell<usize>,
    /// A moving average.
    drive_latency: Cell<Option<Duration>>,
    downloads: Cell<usize>,
}

impl Pacer {
    pub fn new(pool: &BufferPool) -> Rc<Self> {
        let buffer_bytes = pool.buffer_bytes();
        let extra_reads_max = pool.region().bytes() / buffer_bytes / 2;
        Rc::new(Self {
            buffer_bytes,
            extra_reads_max,
            extra_reads_free: Cell::new(extra_reads_max),
            drive_latency: Cell::new(None),
            downloads: Cell::new(0),
        })
    }

    pub fn begin(self: &Rc<Self>, link_bytes_per_second: f64) -> Pace {
        self.downloads.update(|count| count + 1);
        Pace {
            pacer: self.clone(),
            link_bytes_per_second,
            is_answered: Cell::new(false),
            extra_reads: Cell::new(0),
        }
    }
}

/// One download's part in its thread's pacing.
pub struct Pace {
    pacer: Rc<Pacer>,
    link_bytes_per_second: f64,
    is_answered: Cell<bool>,
    /// Its grant.
    extra_reads: Cell<usize>,
}

impl Pace {
    /// Takes the time that the download waited for its first bytes.
    pub fn note_first_read(&self, latency: Duration) {
        let sample = latency.min(LATENCY_MAX);
        self.pacer
            .drive_latency
            .update(|average| Some((average.unwrap_or(sample) * 3 + sample) / 4));
    }

    pub(crate) fn note_answer(&self) {
        self.is_answered.set(true);
    }

    /// Renews the download's grant, and returns how many buffers it may have the drives fill at once.
    pub fn claim_reads(&self) -> usize {
        let pacer = &self.pacer;
        let wanted = if self.is_answered.get() {
            self.reads_to_fill_link().saturating_sub(DEPTH_MIN)
        } else {
            0
        };
        let share = pacer.extra_reads_max / pacer.downloads.get();
        let available = pacer.extra_reads_free.get() + self.extra_reads.get();
        let granted = wanted.min(share).min(available);
        self.extra_reads.set(granted);
        pacer.extra_reads_free.set(available - granted);
        DEPTH_MIN + granted
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    fn reads_to_fill_link(&self) -> usize {
        let latency = self.pacer.drive_latency.get().unwrap_or_default();
        let bytes = (HEADROOM * self.link_bytes_per_second * latency.as_secs_f64()) as usize;
        bytes.div_ceil(self.pacer.buffer_bytes)
    }

    /// How many buffers the download may have on the wire.
    pub(crate) fn writes_max(&self) -> usize {
        let share = WRITES_SHARED / self.pacer.downloads.get();
        if self.is_answered.get() {
            share.clamp(DEPTH_MIN, WRITES_MAX)
        } else {
            DEPTH_MIN
        }
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        self.pacer.downloads.update(|count| count - 1);
        self.pacer.extra_reads_free.update(|free| free + self.extra_reads.get());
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

    fn answered(pacer: &Rc<Pacer>) -> Pace {
        let pace = pacer.begin(LINK);
        pace.note_answer();
        pace
    }

    #[test]
    fn the_depth_follows_the_drives_latency_up_and_down() {
        let pace = answered(&pacer());
        assert_eq!(pace.claim_reads(), 4);
        for (microseconds, reads) in [(100, 39), (200, 77), (30_000_000, 132), (5, 4)] {
            for _ in 0..50 {
                pace.note_first_read(Duration::from_micros(microseconds));
            }
            assert_eq!(pace.claim_reads(), reads, "at {microseconds} us");
        }
    }

    #[test]
    fn a_peer_that_has_not_answered_gets_the_least() {
        let pace = pacer().begin(LINK);
        pace.note_first_read(Duration::from_millis(1));
        assert_eq!((pace.claim_reads(), pace.writes_max()), (4, 4));
    }

    #[test]
    fn downloads_share_half_of_the_pool() {
        let pacer = pacer();
        let pace = answered(&pacer);
        pace.note_first_read(Duration::from_millis(1));
        for (count, reads, writes) in [(3, 36, 8), (63, 6, 4), (0, 132, 16)] {
            let _others: Vec<_> = (0..count).map(|_| answered(&pacer)).collect();
            assert_eq!((pace.claim_reads(), pace.writes_max()), (reads, writes));
        }

        // What a stalled download holds is not granted a second time.
        let newcomer = answered(&pacer);
        assert_eq!(newcomer.claim_reads(), 4);
        assert_eq!((pace.claim_reads(), newcomer.claim_reads()), (68, 68));
        drop(pace);
        assert_eq!(newcomer.claim_reads(), 132);
    }
}
