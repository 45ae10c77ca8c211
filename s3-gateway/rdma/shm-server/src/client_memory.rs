//! One client's memory, and what it costs the target.
//!
//! It can cost in two ways. A page that the target has touched counts in the target's resident set until it is
//! released. And a page that the target is the first to touch is charged to the target's cgroup for as long as the
//! page exists: the kernel has no way to pass that charge on. Each cost has a budget, and is counted in *segments*.
//!
//! A segment starts *cold*: its pages are released after each copy. Once as many bytes have been copied as it holds,
//! the client is evidently reusing it. It then becomes *hot*, budget allowing: its pages stay mapped, and a copy makes
//! no system call.
//!
//! Invariants:
//! - A segment that is hot counts once in the budget `mapped`, and one that is charged counts once in `allocated`.
//! - Both stay so until the memory is dropped.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gusli_wire::SharedMemory;

use crate::budget::Budget;
use crate::pages;

pub const SEGMENT_BYTES: usize = 2 << 20;
const _: () = assert!(SEGMENT_BYTES <= pages::SURVEY_BYTES_MAX);

/// What the clients of one socket may cost the target together.
pub struct Budgets {
    /// For hot segments.
    pub mapped: Budget,
    /// For segments in which the target has been the first to touch a page.
    pub allocated: Budget,
}

impl Budgets {
    pub fn new(bytes_each: usize) -> Arc<Self> {
        Arc::new(Self {
            mapped: Budget::new(bytes_each),
            allocated: Budget::new(bytes_each),
        })
    }
}

#[derive(Default)]
struct Segment {
    /// The bytes that have been copied while the segment was cold. The count stops once it has reached its length.
    cold_bytes: AtomicU32,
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
    mapping: SharedMemory,
    segments: Box<[Segment]>,
    budgets: Arc<Budgets>,
}

/// The numbers of the segments that a span touches.
pub fn segments_of(span: &Range<usize>) -> Range<usize> {
    if span.is_empty() {
        return 0..0;
    }
    span.start / SEGMENT_BYTES..span.end.div_ceil(SEGMENT_BYTES)
}

impl ClientMemory {
    pub fn new(mapping: SharedMemory, budgets: Arc<Budgets>) -> Self {
        let count = mapping.bytes().div_ceil(SEGMENT_BYTES);
        Self {
            mapping,
            segments: std::iter::repeat_with(Segment::default).take(count).collect(),
            budgets,
        }
    }

    pub fn bytes(&self) -> usize {
        self.mapping.bytes()
    }

    pub fn allocated_bytes_max(&self) -> usize {
        self.budgets.allocated.bytes_max()
    }

    fn segment_bytes(&self, number: usize) -> usize {
        SEGMENT_BYTES.min(self.bytes() - number * SEGMENT_BYTES)
    }

    /// The part of a span that lies in a segment.
    fn part_in(number: usize, span: &Range<usize>) -> Range<usize> {
        let segment_start = number * SEGMENT_BYTES;
        span.start.max(segment_start)..span.end.min(segment_start + SEGMENT_BYTES)
    }

    /// Whether a budget covers the segment already, so that its pages need no survey.
    pub fn is_covered(&self, number: usize) -> bool {
        let segment = &self.segments[number];
        segment.is_hot.load(Relaxed) || segment.is_charged.load(Relaxed)
    }

    /// Whether the part of the span that lies in this segment has pages that nobody has touched.
    pub fn has_untouched_pages(&self, number: usize, span: &Range<usize>) -> bool {
        !pages::are_all_allocated(&self.mapping, Self::part_in(number, span))
    }

    /// Counts all of these segments as allocated by the target, or none. Returns whether the budget had room.
    pub fn try_charge(&self, numbers: &[usize]) -> bool {
        let bytes = numbers.iter().map(|&number| self.segment_bytes(number)).sum();
        if !self.budgets.allocated.try_take(bytes) {
            return false;
        }
        for &number in numbers {
            // Another request may have charged it meanwhile.
            if self.segments[number].is_charged.swap(true, Relaxed) {
                self.budgets.allocated.give_back(self.segment_bytes(number));
            }
        }
        true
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
        let segment_bytes = self.segment_bytes(number);
        if (segment.cold_bytes.load(Relaxed) as usize) < segment_bytes {
            let bytes = Self::part_in(number, span).len();
            let bytes = bytes.try_into().expect("a segment is small");
            segment.cold_bytes.fetch_add(bytes, Relaxed);
            return Warmth::Cold;
        }
        if !self.budgets.mapped.try_take(segment_bytes) {
            return Warmth::Cold;
        }
        // Another thread may have made it hot meanwhile.
        if segment.is_hot.swap(true, Relaxed) {
            self.budgets.mapped.give_back(segment_bytes);
        }
        Warmth::Hot
    }

    pub fn write(&self, offset: usize, source: &[u8]) -> Warmth {
        let span = offset..offset + source.len();
        let warmth = self.note_use(&span);
        if warmth == Warmth::Cold {
            pages::prepare_for_writing(&self.mapping, span.clone());
        }
        self.mapping.write(offset, source);
        if warmth == Warmth::Cold {
            pages::release(&self.mapping, span);
        }
        warmth
    }

    pub fn read(&self, offset: usize, target: &mut [u8]) -> Warmth {
        let span = offset..offset + target.len();
        let warmth = self.note_use(&span);
        self.mapping.read(offset, target);
        if warmth == Warmth::Cold {
            pages::release(&self.mapping, span);
        }
        warmth
    }
}

impl Drop for ClientMemory {
    fn drop(&mut self) {
        for (number, segment) in self.segments.iter().enumerate() {
            if segment.is_hot.load(Relaxed) {
                self.budgets.mapped.give_back(self.segment_bytes(number));
            }
            if segment.is_charged.load(Relaxed) {
                self.budgets.allocated.give_back(self.segment_bytes(number));
            }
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
        ClientMemory::new(SharedMemory::map(sealed.as_fd(), bytes).unwrap(), budgets.clone())
    }

    #[test]
    fn a_segment_is_cold_for_one_pass_and_then_hot_while_the_budget_lasts() {
        let budgets = Budgets::new(SEGMENT_BYTES);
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

    #[test]
    fn segments_are_charged_together_and_once() {
        let memory = memory_of(4 * SEGMENT_BYTES, &Budgets::new(3 * SEGMENT_BYTES));
        assert!(!memory.try_charge(&[0, 1, 2, 3]));
        assert!(!memory.is_covered(0));
        assert!(memory.try_charge(&[0]));
        assert!(memory.try_charge(&[0, 1]));
        assert!(memory.try_charge(&[2]));
        assert!(!memory.try_charge(&[3]));
    }
}
