//! What a benchmark has measured, and printing it.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::{Value, json};

const NS_PER_SECOND: u64 = 1_000_000_000;
/// A longer latency is recorded as this one.
const LATENCY_MAX_NS: u64 = 3600 * NS_PER_SECOND;
const LATENCY_SIGNIFICANT_DIGITS: u8 = 2;
const QUANTILES: [(&str, f64); 5] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("max", 1.0),
];

/// The operations of one phase of a benchmark, on one thread or on all.
pub struct Summary {
    /// One entry for each operation.
    latencies_ns: Histogram<u64>,
    bytes: u64,
    /// How long the phase has taken. Of several threads, the slowest counts.
    pub elapsed: Duration,
}

impl Summary {
    pub fn new() -> Self {
        let latencies_ns = Histogram::new_with_max(LATENCY_MAX_NS, LATENCY_SIGNIFICANT_DIGITS);
        Self {
            latencies_ns: latencies_ns.expect("the bounds are valid"),
            bytes: 0,
            elapsed: Duration::ZERO,
        }
    }

    /// Counts one operation.
    #[inline]
    pub fn record(&mut self, latency: Duration, bytes: u64) {
        let latency_ns = latency.as_secs() * NS_PER_SECOND + u64::from(latency.subsec_nanos());
        self.latencies_ns.saturating_record(latency_ns);
        self.bytes += bytes;
    }

    /// Runs `work` for each worker, all at once on threads of their own, and adds up what they have measured.
    pub fn of_threads<W: Send>(
        workers: &mut [W],
        work: impl Fn(&mut W) -> anyhow::Result<Self> + Sync,
    ) -> anyhow::Result<Self> {
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for worker in workers {
                threads.push(scope.spawn(|| work(worker)));
            }
            let mut total = Self::new();
            for thread in threads {
                let measured = thread.join().expect("the thread has reported its panic")?;
                total.latencies_ns += measured.latencies_ns;
                total.bytes += measured.bytes;
                total.elapsed = total.elapsed.max(measured.elapsed);
            }
            Ok(total)
        })
    }

    fn operations(&self) -> u64 {
        self.latencies_ns.len()
    }

    fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    /// The name of each quantile, with its latency in microseconds.
    fn latencies_us(&self) -> [(&'static str, f64); QUANTILES.len()] {
        QUANTILES.map(|(name, quantile)| {
            let latency_ns = self.latencies_ns.value_at_quantile(quantile);
            (name, latency_ns as f64 / 1000.0)
        })
    }

    pub fn to_json(&self) -> Value {
        json!({
            "operations": self.operations(),
            "bytes": self.bytes,
            "seconds": self.elapsed.as_secs_f64(),
            "operations_per_second": self.per_second(self.operations()),
            "bytes_per_second": self.per_second(self.bytes),
            "latency_us": Value::from_iter(self.latencies_us()),
        })
    }

    /// Prints two lines for a person, under the name of the phase.
    pub fn print(&self, phase_name: &str) {
        let count = self.operations();
        let seconds = self.elapsed.as_secs_f64();
        let rate = self.per_second(count);
        let megabytes = self.per_second(self.bytes) / 1e6;
        println!("{phase_name}: {rate:.0} operations/s, {megabytes:.1} MB/s ({count} in {seconds:.2} s)");
        let latencies = self.latencies_us().map(|(name, value)| format!("{name} {value:.1}"));
        println!("  latency in us: {}", latencies.join(", "));
    }
}
