//! One client's memory, and what it costs the target.
//!
//! It can cost in two ways. A page that the target has touched counts in the target's resident set until it is
//! released. And a page that the target is the first to touch is charged to the target's cgroup for as long as the
//! page exists: the kernel has no way to pass that charge on. Each cost has a budget, and is counted in *segments*.
//!
//! A segment starts *cold*: its pages are released after each copy. Once a few requests have named it, or as many
//! bytes have been copied as it holds, the client is evidently reusing it. It then becomes *hot*, budget allowing: its
//! pages stay mapped, and a copy makes no system call.
//!
//! Invariants:
//! - A segment that is hot counts once in the share `mapped`, until the memory is dropped.
//! - A segment is marked as charged only if the ledger has charged it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use gusli_wire::{GuardedMemory, SharedMemory};

use crate::budget::{Budget, Share};
use crate::ledger::{Ledger, Ledgers, MemoryId};
use crate::pages;
use crate::segments::{SEGMENT_BYTES, part_in, segment_bytes, segments_of};

const _: () = assert!(SEGMENT_BYTES <= pages::SURVEY_BYTES_MAX);
/// The request that makes a segment hot. One pass in parts of 1 MiB or more names a segment at most three times.
const VISITS_TO_WARM: u8 = 4;

/// What the clients of one socket may cost the target together.
pub struct Budgets {
    /// For hot segments.
    mapped: Arc<Budget>,
    /// For segments in which the target is the first to touch a page.
    allocated: Ledgers,
}

impl Budgets {
    pub fn new(bytes_each: usize) -> Arc<Self> {
        Arc::new(Self {
            mapped: Budget::new(bytes_each),
            allocated: Ledgers::new(bytes_each),
        })
    }
}

#[derive(Default)]
struct Segment {
    /// The bytes that have been copied while the segment was cold. The count stops once it has reached its length.
    cold_bytes: AtomicU32,
    /// The requests that have named the segment, up to [`VISITS_TO_WARM`].
    visits: AtomicU8,
    is_hot: AtomicBool,
    is_charged: AtomicBool,
}

/// How a copy went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warmth {
    Hot,
    /// Pages had to be mapped and released, which takes several times as long as the copy.
    Cold,
}

pub struct ClientMemory {
    guarded: GuardedMemory,
    segments: Box<[Segment]>,
    budgets: Arc<Budgets>,
    mapped: Mutex<Share>,
    /// `None` only while the memory is being dropped.
    ledger: Option<Mutex<Ledger>>,
}

impl ClientMemory {
    pub fn new(guarded: GuardedMemory, id: MemoryId, budgets: Arc<Budgets>) -> Self {
        assert_eq!(guarded.shm().bytes(), id.bytes);
        let count = id.bytes.div_ceil(SEGMENT_BYTES);
        Self {
            guarded,
            segments: std::iter::repeat_with(Segment::default).take(count).collect(),
            mapped: Mutex::new(Share::new(&budgets.mapped)),
            ledger: Some(Mutex::new(budgets.allocated.open(id))),
            budgets,
        }
    }

    pub fn mapping(&self) -> &SharedMemory {
        self.guarded.shm()
    }

    /// Whether the client's file has lost pages that the target touched. Copies then reach zeros of the target's own.
    pub fn has_shrunk(&self) -> bool {
        self.guarded.is_poisoned()
    }

    pub fn bytes(&self) -> usize {
        self.mapping().bytes()
    }

    pub fn allocated_bytes_max(&self) -> usize {
        self.budgets.allocated.bytes_max()
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.as_ref().expect("the memory is in use").lock().unwrap()
    }

    /// Notes that a request names the segment.
    pub fn note_visit(&self, number: usize) {
        let visits = &self.segments[number].visits;
        let count = visits.load(Relaxed);
        // A visit that another thread overwrites only delays the warming.
        if count < VISITS_TO_WARM {
            visits.store(count + 1, Relaxed);
        }
    }

    /// Whether a budget covers the segment already, so that its pages need no survey.
    pub fn is_covered(&self, number: usize) -> bool {
        let segment = &self.segments[number];
        segment.is_hot.load(Relaxed) || segment.is_charged.load(Relaxed)
    }

    /// Whether the part of the span that lies in this segment has pages that nobody has touched.
    pub fn has_untouched_pages(&self, number: usize, span: &Range<usize>) -> bool {
        !pages::are_all_allocated(self.mapping(), part_in(number, span))
    }

    /// Reserves all of these segments as to be allocated by the target, or none. Returns whether the budget had room.
    pub fn try_reserve(&self, numbers: &[usize]) -> bool {
        self.budgets.allocated.expire(Instant::now());
        self.ledger().try_reserve(numbers)
    }

    /// Ends a reservation. Only those of its segments that the copied span touches stay counted.
    pub fn settle(&self, reserved: &[usize], copied: &Range<usize>) {
        let reached = segments_of(copied);
        self.ledger().settle(reserved, &reached);
        for &number in reserved {
            if reached.contains(&number) {
                self.segments[number].is_charged.store(true, Relaxed);
            }
        }
    }

    /// Notes that a span is about to be copied, and returns whether all of its segments are hot.
    fn note_use(&self, span: &Range<usize>) -> Warmth {
        let mut warmth = Warmth::Hot;
        for number in segments_of(span) {
            if !self.segments[number].is_hot.load(Relaxed) && self.warm_up(number, span) == Warmth::Cold {
                warmth = Warmth::Cold;
            }
        }
        warmth
    }

    fn warm_up(&self, number: usize, span: &Range<usize>) -> Warmth {
        let segment = &self.segments[number];
        let segment_bytes = segment_bytes(number, self.bytes());
        let is_often_named = segment.visits.load(Relaxed) >= VISITS_TO_WARM;
        let has_had_a_pass = segment.cold_bytes.load(Relaxed) as usize >= segment_bytes;
        if !is_often_named && !has_had_a_pass {
            let bytes = part_in(number, span).len();
            let bytes = bytes.try_into().expect("a segment is small");
            segment.cold_bytes.fetch_add(bytes, Relaxed);
            return Warmth::Cold;
        }
        let mut mapped = self.mapped.lock().unwrap();
        // Another thread may have made it hot meanwhile.
        if !segment.is_hot.load(Relaxed) && !mapped.try_take(segment_bytes) {
            return Warmth::Cold;
        }
        segment.is_hot.store(true, Relaxed);
        Warmth::Hot
    }

    /// Gets a span ready to be written. The result goes to [`Self::end_use`].
    pub fn begin_write(&self, span: &Range<usize>) -> Warmth {
        let warmth = self.note_use(span);
        if warmth == Warmth::Cold {
            pages::prepare_for_writing(self.mapping(), span.clone());
        }
        warmth
    }

    pub fn end_use(&self, span: Range<usize>, warmth: Warmth) {
        if warmth == Warmth::Cold {
            pages::release(self.mapping(), span);
        }
    }

    pub fn write(&self, offset: usize, source: &[u8]) -> Warmth {
        let span = offset..offset + source.len();
        let warmth = self.begin_write(&span);
        self.mapping().write(offset, source);
        self.end_use(span, warmth);
        warmth
    }

    pub fn read(&self, offset: usize, target: &mut [u8]) -> Warmth {
        let span = offset..offset + target.len();
        let warmth = self.note_use(&span);
        self.mapping().read(offset, target);
        self.end_use(span, warmth);
        warmth
    }
}

impl Drop for ClientMemory {
    fn drop(&mut self) {
        if let Some(Ok(ledger)) = self.ledger.take().map(Mutex::into_inner) {
            self.budgets.allocated.close(ledger, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use kantele_shm::SealedMemory;

    use super::*;

    fn memory_of(bytes: usize, budgets: &Arc<Budgets>) -> ClientMemory {
        let sealed = SealedMemory::new(bytes).unwrap();
        let id = MemoryId {
            device: 1,
            inode: 1,
            bytes,
        };
        let mapping = SharedMemory::map(sealed.as_fd(), bytes).unwrap();
        ClientMemory::new(GuardedMemory::new(mapping).unwrap(), id, budgets.clone())
    }

    #[test]
    fn a_segment_is_cold_for_one_pass_and_then_hot_while_the_budget_lasts() {
        let budgets = Budgets::new(2 * SEGMENT_BYTES);
        let memory = memory_of(2 * SEGMENT_BYTES, &budgets);
        let half = vec![7; SEGMENT_BYTES / 2];
        let pass = |memory: &ClientMemory| [0, 1, 2, 3].map(|index| memory.write(index * half.len(), &half));
        let first_is_hot = [Warmth::Hot, Warmth::Hot, Warmth::Cold, Warmth::Cold];

        assert_eq!(pass(&memory), [Warmth::Cold; 4]);
        assert_eq!(pass(&memory), first_is_hot);
        let mut copy = vec![0; memory.bytes()];
        memory.read(0, &mut copy);
        assert!(copy.iter().all(|&byte| byte == 7), "released pages lost their bytes");

        drop(memory);
        let successor = memory_of(2 * SEGMENT_BYTES, &budgets);
        pass(&successor);
        assert_eq!(pass(&successor), first_is_hot);
    }

    #[test]
    fn only_untouched_pages_of_the_span_itself_count() {
        let memory = memory_of(SEGMENT_BYTES + 5, &Budgets::new(0));
        let span = SEGMENT_BYTES - 100..SEGMENT_BYTES + 5;
        assert_eq!(
            [0, 1].map(|number| memory.has_untouched_pages(number, &span)),
            [true; 2]
        );
        memory.write(span.start, &[1; 105]);
        assert_eq!(
            [0, 1].map(|number| memory.has_untouched_pages(number, &span)),
            [false; 2]
        );
    }

    /// Makes small requests to one segment, and returns how the last one went.
    fn visit(memory: &ClientMemory, number: usize, times: u8) -> Warmth {
        let mut warmth = Warmth::Cold;
        for _ in 0..times {
            memory.note_visit(number);
            warmth = memory.write(number * SEGMENT_BYTES, &[1; 100]);
        }
        warmth
    }

    #[test]
    fn a_few_small_requests_make_a_segment_hot() {
        let memory = memory_of(SEGMENT_BYTES, &Budgets::new(2 * SEGMENT_BYTES));
        assert_eq!(visit(&memory, 0, 3), Warmth::Cold);
        assert_eq!(visit(&memory, 0, 1), Warmth::Hot);
    }

    #[test]
    fn an_idle_client_leaves_room_for_another_to_warm_up() {
        let budgets = Budgets::new(8 * SEGMENT_BYTES);
        let idle = memory_of(8 * SEGMENT_BYTES, &budgets);
        let hot = (0..8).filter(|&number| visit(&idle, number, VISITS_TO_WARM) == Warmth::Hot);
        assert_eq!(hot.count(), 6);
        let newcomer = memory_of(SEGMENT_BYTES, &budgets);
        assert_eq!(visit(&newcomer, 0, VISITS_TO_WARM), Warmth::Hot);
    }
}
