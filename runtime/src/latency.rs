//! A latency histogram that is cheap enough for every I/O.

/// From 1 us to 17 s, and one for the rest.
const BUCKETS: usize = 26;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// Bucket `n` counts what took less than 2^n us, and no less than half of that.
    counts: [u64; BUCKETS],
    total_ns: u128,
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        let bits = u64::BITS - (nanoseconds / 1000).leading_zeros();
        self.counts[(bits as usize).min(BUCKETS - 1)] += 1;
        self.total_ns += u128::from(nanoseconds);
    }

    pub fn total_seconds(&self) -> f64 {
        self.total_ns as f64 / 1e9
    }

    pub fn add(&mut self, other: &Self) {
        self.counts
            .iter_mut()
            .zip(other.counts)
            .for_each(|(own, other)| *own += other);
        self.total_ns += other.total_ns;
    }

    /// Each upper bound in seconds, with the number of operations below it. The last bound is infinite.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = (0..BUCKETS - 1)
            .map(|bits| f64::from(1u32 << bits) / 1e6)
            .chain([f64::INFINITY]);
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
        [0, 3, 4, 100_000_000]
            .repeat(2)
            .into_iter()
            .for_each(|micros| latencies.record(micros * 1000));
        let buckets: Vec<_> = latencies.cumulative().collect();
        assert_eq!(buckets[..4], [(1e-6, 2), (2e-6, 2), (4e-6, 4), (8e-6, 6)]);
        assert_eq!(buckets[24..], [(16.777_216, 6), (f64::INFINITY, 8)]);
    }
}
