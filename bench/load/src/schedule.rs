//! When the requests of an open loop are due. No answer, however late, moves a later request.

use std::time::{Duration, Instant};

use anyhow::ensure;

/// Parses the length of a measurement.
pub fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    let length = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(
        !length.is_zero() && length.as_secs() <= 600,
        "it must be above 0, and at most 600"
    );
    Ok(length)
}

/// Parses a number of requests a second.
pub fn parse_rate(text: &str) -> anyhow::Result<f64> {
    let rate = text.parse()?;
    ensure!((1.0..=1e7).contains(&rate), "it must be from 1 to 10,000,000");
    Ok(rate)
}

/// Each gap is from half to one and a half times the mean, so that the requests do not lock onto a server's timer.
pub struct Schedule {
    mean_gap: Duration,
    due: Instant,
    random: fastrand::Rng,
}

impl Schedule {
    /// The first request is due one gap after `start`, so that it finds the server as the others do.
    pub fn new(start: Instant, requests_per_second: f64) -> Self {
        let mut schedule = Self {
            mean_gap: Duration::from_secs_f64(1.0 / requests_per_second),
            due: start,
            random: fastrand::Rng::new(),
        };
        schedule.advance();
        schedule
    }

    /// When the first request that has not been sent is due.
    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn advance(&mut self) {
        self.due += self.mean_gap.mul_f64(0.5 + self.random.f64());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_vary_around_their_mean() {
        let start = Instant::now();
        let mut schedule = Schedule::new(start, 1000.0);
        let mut gaps = Vec::new();
        for _ in 0..10_000 {
            let before = schedule.due();
            schedule.advance();
            gaps.push((schedule.due() - before).as_micros());
        }
        assert!((500..600).contains(gaps.iter().min().unwrap()));
        assert!((1400..=1500).contains(gaps.iter().max().unwrap()));
        assert!((9700..10_300).contains(&(schedule.due() - start).as_millis()));
    }
}
