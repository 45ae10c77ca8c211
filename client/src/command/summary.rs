//! What a benchmark has measured, and printing it.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::{Value, json};

const LATENCY_MAX_NS: u64 = 3600 * 1_000_000_000;
const QUANTILES: [(&str, f64); 5] = [
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p99.9", 0.999),
    ("max", 1.0),
];

pub struct Summary {
    latencies_ns: Histogram<u64>,
    bytes: u64,
    pub elapsed: Duration,
}

impl Summary {
    pub fn new() -> Self {
        let latencies_ns = Histogram::new_with_max(LATENCY_MAX_NS, 2).expect("the bounds are valid");
        Self {
            latencies_ns,
            bytes: 0,
            elapsed: Duration::ZERO,
        }
    }

    #[inline]
    pub fn record(&mut self, latency: Duration, bytes: u64) {
        self.latencies_ns
            .saturating_record(latency.as_secs() * 1_000_000_000 + u64::from(latency.subsec_nanos()));
        self.bytes += bytes;
    }

    /// Runs `work` on threads that start together, each with its own state, and adds up what they measured.
    pub fn of_threads<S: Send>(
        states: &mut [S],
        work: impl Fn(&mut S) -> anyhow::Result<Self> + Sync,
    ) -> anyhow::Result<Self> {
        std::thread::scope(|scope| {
            let threads: Vec<_> = states.iter_mut().map(|state| scope.spawn(|| work(state))).collect();
            threads.into_iter().try_fold(Self::new(), |mut total, thread| {
                let own = thread.join().expect("a panic has been reported")?;
                total.latencies_ns += own.latencies_ns;
                Ok(Self {
                    bytes: total.bytes + own.bytes,
                    elapsed: total.elapsed.max(own.elapsed),
                    ..total
                })
            })
        })
    }

    fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    fn latencies_us(&self) -> impl Iterator<Item = (&'static str, f64)> {
        QUANTILES
            .into_iter()
            .map(|(name, quantile)| (name, self.latencies_ns.value_at_quantile(quantile) as f64 / 1000.0))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "operations": self.latencies_ns.len(),
            "bytes": self.bytes,
            "seconds": self.elapsed.as_secs_f64(),
            "operations_per_second": self.per_second(self.latencies_ns.len()),
            "bytes_per_second": self.per_second(self.bytes),
            "latency_us": Value::from_iter(self.latencies_us()),
        })
    }

    pub fn print(&self, name: &str) {
        let (count, seconds) = (self.latencies_ns.len(), self.elapsed.as_secs_f64());
        println!(
            "{name}: {:.0} operations/s, {:.1} MB/s ({count} in {seconds:.2} s)",
            self.per_second(count),
            self.per_second(self.bytes) / 1e6
        );
        let latencies: Vec<_> = self
            .latencies_us()
            .map(|(name, value)| format!("{name} {value:.1}"))
            .collect();
        println!("  latency in us: {}", latencies.join(", "));
    }
}
