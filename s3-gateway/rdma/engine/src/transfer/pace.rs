//! How many buffers a GET has in flight, at the drives and on the wire.
//!
//! To keep a link busy, the reads in flight must hold what the link sends while the drive answers one. That latency is
//! taken from each GET's first read, since the later ones also wait behind their own kind: following those would
//! deepen the queue for ever on a drive that is slower than the link.
//!
//! Invariants:
//! - The extra reads that are free, and those that downloads have been granted, add up to `extra_reads_max`.
//! - `downloads` counts those that are large and have not stalled. Only they are granted extra reads.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use kantele_runtime::BufferPool;
use kantele_verbs::QueuePair;

/// What a transfer may have in each of the two places. Until its peer has answered, it has no more.
pub const DEPTH_MIN: usize = 4;
/// With buffers of 256 KiB, that is 84 us at 400 Gb/s: about one turn of a busy reactor.
const WRITES_MAX: usize = QueuePair::DEPTH as usize;
/// The downloads of a thread divide this many writes. Many shallow downloads keep a link as busy as a deep one.
const WRITES_SHARED: usize = 2 * WRITES_MAX;
/// The factor that allows for a drive's latency varying from read to read.
const HEADROOM: f64 = 2.0;
/// A longer sample counts as this, so that one slow read is soon forgotten.
const LATENCY_MAX: Duration = Duration::from_millis(100);
const _: () = assert!(DEPTH_MIN <= WRITES_MAX);

/// What the downloads of one thread share.
pub struct Pacer {
    buffer_bytes: usize,
    /// Reads beyond [`DEPTH_MIN`], for all downloads together: half of the pool.
    extra_reads_max: usize,
    extra_reads_free: Cell<usize>,
    /// A moving average over first reads.
    drive_latency: Cell<Option<Duration>>,
    downloads: Cell<usize>,
}

impl Pacer {
    pub fn new(pool: &BufferPool) -> Rc<Self> {
        let extra_reads_max = pool.buffers_max() / 2;
        Rc::new(Self {
            buffer_bytes: pool.buffer_bytes(),
            extra_reads_max,
            extra_reads_free: Cell::new(extra_reads_max),
            drive_latency: Cell::new(None),
            downloads: Cell::new(0),
        })
    }

    /// Begins to pace a download of `bytes`. The link's rate is asked for only if it matters.
    pub fn begin(self: &Rc<Self>, bytes: u64, link_bytes_per_second: impl FnOnce() -> f64) -> Pace {
        let mut pace = Pace {
            pacer: self.clone(),
            link_bytes_per_second: 0.0,
            phase: Phase::Small,
            extra_reads: 0,
            wants_first_read: false,
        };
        if bytes > self.buffer_bytes as u64 {
            self.downloads.update(|count| count + 1);
            pace.link_bytes_per_second = link_bytes_per_second();
            pace.phase = Phase::Unanswered;
            pace.wants_first_read = true;
        }
        pace
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The download fits one buffer. It has nothing to read ahead, and says little about how long a large read takes.
    Small,
    Unanswered,
    Flowing,
    /// The peer's last answer was late, or still is. Reading ahead would only be thrown away again.
    Stalled,
}

/// One download's part in its thread's pacing.
pub struct Pace {
    pacer: Rc<Pacer>,
    link_bytes_per_second: f64,
    phase: Phase,
    /// The download's grant.
    extra_reads: usize,
    wants_first_read: bool,
}

impl Pace {
    /// Whether the next read is to be timed, for [`Pace::note_first_read`].
    pub fn wants_first_read(&self) -> bool {
        self.wants_first_read
    }

    /// Takes the time that the download waited for its first bytes.
    pub fn note_first_read(&mut self, latency: Duration) {
        self.wants_first_read = false;
        let sample = latency.min(LATENCY_MAX);
        let average = self.pacer.drive_latency.get().unwrap_or(sample);
        self.pacer.drive_latency.set(Some((average * 3 + sample) / 4));
    }

    /// Notes a completion that came before the peer counted as stalled.
    pub fn note_prompt_answer(&mut self) {
        if self.phase == Phase::Stalled {
            self.pacer.downloads.update(|count| count + 1);
        }
        if self.phase != Phase::Small {
            self.phase = Phase::Flowing;
        }
    }

    /// Leaves the download's grant, and its part of what is divided, to the others.
    pub fn note_stall(&mut self) {
        if matches!(self.phase, Phase::Unanswered | Phase::Flowing) {
            self.phase = Phase::Stalled;
            self.pacer.downloads.update(|count| count - 1);
            self.set_grant(0);
        }
    }

    /// Renews the download's grant, and returns how many buffers it may have the drives fill at once. A small
    /// download has no say in that.
    pub fn claim_reads(&mut self) -> Option<usize> {
        match self.phase {
            Phase::Small => None,
            Phase::Stalled => Some(1),
            Phase::Unanswered => Some(DEPTH_MIN),
            Phase::Flowing => {
                let wanted = self.reads_to_fill_link().saturating_sub(DEPTH_MIN);
                let share = self.pacer.extra_reads_max / self.pacer.downloads.get();
                let available = self.pacer.extra_reads_free.get() + self.extra_reads;
                self.set_grant(wanted.min(share).min(available));
                Some(DEPTH_MIN + self.extra_reads)
            }
        }
    }

    fn set_grant(&mut self, extra_reads: usize) {
        let free = self.pacer.extra_reads_free.get() + self.extra_reads - extra_reads;
        debug_assert!(free <= self.pacer.extra_reads_max);
        self.pacer.extra_reads_free.set(free);
        self.extra_reads = extra_reads;
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    fn reads_to_fill_link(&self) -> usize {
        let latency = self.pacer.drive_latency.get().unwrap_or_default();
        let bytes = (HEADROOM * self.link_bytes_per_second * latency.as_secs_f64()) as usize;
        bytes.div_ceil(self.pacer.buffer_bytes)
    }

    /// How many buffers the download may have on the wire.
    pub fn writes_max(&self) -> usize {
        if self.phase != Phase::Flowing {
            return DEPTH_MIN;
        }
        let share = WRITES_SHARED / self.pacer.downloads.get();
        share.clamp(DEPTH_MIN, WRITES_MAX)
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        // A download that has ended leaves the same to the others as one that has stalled.
        self.note_stall();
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

    fn unanswered(pacer: &Rc<Pacer>) -> Pace {
        pacer.begin(1 << 30, || LINK)
    }

    fn answered(pacer: &Rc<Pacer>) -> Pace {
        let mut pace = unanswered(pacer);
        pace.note_prompt_answer();
        pace
    }

    /// The reads at the drives, and the writes on the wire.
    fn depths(pace: &mut Pace) -> (usize, usize) {
        (pace.claim_reads().unwrap(), pace.writes_max())
    }

    #[test]
    fn the_depth_follows_the_drives_latency_up_and_down() {
        let mut pace = answered(&pacer());
        assert_eq!(pace.claim_reads(), Some(4));
        for (microseconds, reads) in [(100, 39), (200, 77), (30_000_000, 132), (5, 4)] {
            for _ in 0..50 {
                pace.note_first_read(Duration::from_micros(microseconds));
            }
            assert_eq!(pace.claim_reads(), Some(reads), "at {microseconds} us");
        }
    }

    #[test]
    fn a_peer_that_has_not_answered_gets_the_least() {
        let mut pace = unanswered(&pacer());
        pace.note_first_read(Duration::from_millis(1));
        assert_eq!(depths(&mut pace), (4, 4));
    }

    #[test]
    fn downloads_share_half_of_the_pool() {
        let pacer = pacer();
        let mut pace = answered(&pacer);
        pace.note_first_read(Duration::from_millis(1));
        for (count, reads, writes) in [(3, 36, 8), (63, 6, 4), (0, 132, 16)] {
            let _others: Vec<_> = (0..count).map(|_| answered(&pacer)).collect();
            assert_eq!(depths(&mut pace), (reads, writes));
        }

        // What one download holds is not granted a second time.
        let mut newcomer = answered(&pacer);
        assert_eq!(newcomer.claim_reads(), Some(4));
        assert_eq!(pace.claim_reads(), Some(68));
        assert_eq!(newcomer.claim_reads(), Some(68));
        drop(pace);
        assert_eq!(newcomer.claim_reads(), Some(132));
    }

    #[test]
    fn a_stalled_download_leaves_its_depth_to_the_others_until_it_flows_again() {
        let pacer = pacer();
        let mut stalled = answered(&pacer);
        stalled.note_first_read(Duration::from_millis(1));
        assert_eq!(depths(&mut stalled), (132, 16));

        stalled.note_stall();
        let mut healthy = answered(&pacer);
        assert_eq!(depths(&mut healthy), (132, 16));
        assert_eq!(depths(&mut stalled), (1, 4));

        drop(healthy);
        stalled.note_prompt_answer();
        assert_eq!(depths(&mut stalled), (132, 16));
    }
}
