//! What an allocation really takes in RAM, and how it lies there.

/// A value with cache lines of its own, so that writing to it does not slow down threads that read its neighbours.
/// Processors fetch lines of 64 bytes in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct OwnLines<T>(pub T);

impl<T> std::ops::Deref for OwnLines<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The bytes that mimalloc, the target's allocator, sets aside when it is asked for so many.
///
/// Its sizes are multiples of 16, with four steps from each power of two to the next. Other allocators waste about as
/// much or less.
pub const fn allocated_bytes(wanted: usize) -> u64 {
    let step = if wanted <= 128 {
        16
    } else {
        wanted.next_power_of_two() / 8
    };
    wanted.next_multiple_of(step) as u64
}

/// The RAM that a small vector takes outside itself.
pub fn heap_bytes<A: smallvec::Array>(vector: &smallvec::SmallVec<A>) -> u64 {
    if vector.spilled() {
        allocated_bytes(vector.capacity() * size_of::<A::Item>())
    } else {
        0
    }
}
