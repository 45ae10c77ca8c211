//! The fuzzer's input, read as a series of decisions. Zeros, and the end of the input, always make the plainest one.

use std::ops::RangeInclusive;

use arbitrary::Unstructured;

pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(Unstructured::new(input))
    }

    pub fn are_used_up(&self) -> bool {
        self.0.is_empty()
    }

    pub fn number(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.int_in_range(range).expect("any input gives a number")
    }

    /// True for about one in `count` inputs.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.number(1..=count) == count
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.number(0..=options.len() - 1)].clone()
    }

    /// Up to `count_max` bytes of the input, as they are.
    pub fn bytes(&mut self, count_max: usize) -> &'a [u8] {
        let count = self.number(0..=count_max).min(self.0.len());
        self.0.bytes(count).expect("the input has that many")
    }

    /// Up to `bytes_max` bytes of the input, as text.
    pub fn text(&mut self, bytes_max: usize) -> String {
        String::from_utf8_lossy(self.bytes(bytes_max)).into_owned()
    }

    /// Replaces a few bytes somewhere in `bytes` with a few of the input.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        let start = self.number(0..=bytes.len());
        let end = bytes.len().min(start + self.number(0..=8));
        bytes.splice(start..end, self.bytes(8).iter().copied());
    }
}
