//! A latency histogram that is cheap enough for every I/O.

use std::time::Duration;

/// From 1 us to 17 s, and one for the rest.
const BUCKETS: usize = 26;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// Bucket `n` counts what took less than 2^n us, and no less than half of that.
    counts: [u64; BUCKETS],
    pub total: Duration,
}

impl Latencies {
    /// For `count` operations that each took this long.
    #[inline]
    pub fn record(&mut self, latency: Duration, count: u32) {
        let bits = u128::BITS - latency.as_micros().leading_zeros();
        self.counts[(bits as usize).min(BUCKETS - 1)] += u64::from(count);
        self.total = self.total.saturating_add(latency.saturating_mul(count));
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.total = self.total.saturating_add(other.total);
    }

    /// Each upper bound in seconds, with the number of operations below it. The last bound is infinite.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = (0..BUCKETS - 1).map(|bits| f64::from(1u32 << bits) / 1e6).chain([f64::INFINITY]);
        bounds.zip(self.counts.into_iter().scan(0, |below, count| {
            *below += count;
            Some(*below)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_latency_is_counted_below_its_bound() {
        let mut latencies = Latencies::default();
        [0, 3, 4, 100_000_000].into_iter().for_each(|micros| latencies.record(Duration::from_micros(micros), 2));
        let buckets: Vec<_> = latencies.cumulative().collect();
        assert_eq!(buckets[..4], [(1e-6, 2), (2e-6, 2), (4e-6, 4), (8e-6, 6)]);
        assert_eq!(buckets[24..], [(16.777_216, 6), (f64::INFINITY, 8)]);
    }
}
