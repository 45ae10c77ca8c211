//! The latencies of one measurement. All are kept, so the percentiles are exact.

use std::time::Duration;

use serde_json::{Value, json};

#[derive(Default)]
pub struct Latencies(Vec<Duration>);

fn microseconds(latency: Duration) -> f64 {
    latency.as_nanos() as f64 / 1000.0
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.push(latency);
    }

    /// The percentiles in microseconds, and with `lists_samples` every latency. It is null if there is none.
    pub fn into_json(mut self, lists_samples: bool) -> Value {
        if self.0.is_empty() {
            return Value::Null;
        }
        self.0.sort_unstable();
        let at_thousandth = |thousandths: usize| {
            let rank = (self.0.len() * thousandths).div_ceil(1000);
            microseconds(self.0[rank - 1])
        };
        let mut figures = json!({
            "median": at_thousandth(500),
            "p99": at_thousandth(990),
            "p99.9": at_thousandth(999),
            "max": at_thousandth(1000),
        });
        if lists_samples {
            figures["samples"] = self.0.into_iter().map(microseconds).collect();
        }
        figures
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_of_its_rank() {
        let mut latencies = Latencies::default();
        for micros in (1..=2000).rev() {
            latencies.record(Duration::from_micros(micros));
        }
        let expected = json!({"median": 1000.0, "p99": 1980.0, "p99.9": 1998.0, "max": 2000.0});
        assert_eq!(latencies.into_json(false), expected);
    }
}
