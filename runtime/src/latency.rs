//! A latency histogram that is cheap enough for every I/O.

/// One bucket for each power of two from 1 us to 17 s, and one for the rest.
const BUCKETS: usize = 26;

/// How long operations took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// Bucket `n` counts what took less than 2^n us, and no less than half of that.
    counts: [u64; BUCKETS],
    total_ns: u128,
}

impl Latencies {
    /// Counts one operation.
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        let microseconds = nanoseconds / 1000;
        let significant_bits = u64::BITS - microseconds.leading_zeros();
        let bucket = (significant_bits as usize).min(BUCKETS - 1);
        self.counts[bucket] += 1;
        self.total_ns += u128::from(nanoseconds);
    }

    /// The time that all operations took together.
    pub fn total_seconds(&self) -> f64 {
        self.total_ns as f64 / 1e9
    }

    /// The number of operations.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Adds the operations of another histogram to this one.
    pub fn add(&mut self, other: &Self) {
        for (count, other_count) in self.counts.iter_mut().zip(other.counts) {
            *count += other_count;
        }
        self.total_ns += other.total_ns;
    }

    /// Each upper bound in seconds, with the number of operations below it. The last bound is infinite.
    pub fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let mut below = 0;
        self.counts.into_iter().enumerate().map(move |(bucket, count)| {
            below += count;
            (upper_bound_seconds(bucket), below)
        })
    }
}

fn upper_bound_seconds(bucket: usize) -> f64 {
    if bucket == BUCKETS - 1 {
        return f64::INFINITY;
    }
    let microseconds = 1u32 << bucket;
    f64::from(microseconds) / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_latency_is_counted_below_its_bound() {
        let mut latencies = Latencies::default();
        for microseconds in [0, 3, 4, 100_000_000].repeat(2) {
            latencies.record(microseconds * 1000);
        }
        assert_eq!(latencies.count(), 8);
        let buckets: Vec<_> = latencies.cumulative().collect();
        assert_eq!(buckets[..4], [(1e-6, 2), (2e-6, 2), (4e-6, 4), (8e-6, 6)]);
        assert_eq!(buckets[24..], [(16.777_216, 6), (f64::INFINITY, 8)]);
    }
}
