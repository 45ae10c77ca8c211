//! The pieces in which a client's memory is counted.

use std::ops::Range;

pub const SEGMENT_BYTES: usize = 2 << 20;

/// The numbers of the segments that a span touches.
pub fn segments_of(span: &Range<usize>) -> Range<usize> {
    if span.is_empty() {
        return 0..0;
    }
    span.start / SEGMENT_BYTES..span.end.div_ceil(SEGMENT_BYTES)
}

/// The part of a span that lies in a segment.
pub fn part_in(number: usize, span: &Range<usize>) -> Range<usize> {
    let segment_start = number * SEGMENT_BYTES;
    span.start.max(segment_start)..span.end.min(segment_start + SEGMENT_BYTES)
}

/// The length of a segment. Only a memory's last segment can be short.
pub fn segment_bytes(number: usize, memory_bytes: usize) -> usize {
    part_in(number, &(0..memory_bytes)).len()
}
