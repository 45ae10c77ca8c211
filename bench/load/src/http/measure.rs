//! The command `http`: a closed loop for rates, and an open loop for latencies.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::pool::Pool;
use super::traffic::{Traffic, Work};
use crate::latencies::Latencies;
use crate::schedule::{Schedule, parse_rate, parse_seconds};

/// Few system calls, and a buffer that still fits the processor's cache.
const SLICE_BYTES: usize = 256 << 10;
const SLEEP_MAX: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct HttpArguments {
    #[command(flatten)]
    traffic: Traffic,
    /// For how long requests are started. All of them are waited for. A fill takes as long as it needs
    #[arg(long, value_parser = parse_seconds, default_value = "2")]
    seconds: Duration,
    /// Requests a second, whatever the server does. Each is timed from when it was due
    #[arg(long, value_parser = parse_rate)]
    rate: Option<f64>,
    /// List every latency
    #[arg(long, requires = "rate")]
    samples: bool,
}

fn own_cpu_time() -> anyhow::Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}

/// Keeps a request on every connection until the end, if there is one, or until the requests run out.
fn closed_loop(pool: &mut Pool, end: Option<Instant>) -> anyhow::Result<()> {
    while pool.has_more_requests() {
        if pool.can_start() {
            let now = Instant::now();
            if end.is_some_and(|end| now >= end) {
                break;
            }
            pool.start(now);
        } else {
            pool.step(SLEEP_MAX)?;
        }
    }
    pool.drain()
}

/// Makes every request that is due before the end. One that finds no idle connection waits, and that time counts.
/// The loop never sleeps, so that its own waking is not counted.
fn open_loop(pool: &mut Pool, mut schedule: Schedule, end: Instant) -> anyhow::Result<Latencies> {
    let mut latencies = Latencies::default();
    loop {
        let is_more_due = schedule.due() < end && pool.has_more_requests();
        if !is_more_due && !pool.is_waiting() {
            return Ok(latencies);
        }
        if is_more_due && pool.can_start() && schedule.due() <= Instant::now() {
            pool.start(schedule.due());
            schedule.advance();
        }
        if let Some(latency) = pool.step(Duration::ZERO)? {
            latencies.record(latency);
        }
    }
}

pub fn measure(arguments: &HttpArguments) -> anyhow::Result<Value> {
    let traffic = &arguments.traffic;
    let mut pool = Pool::warmed(traffic, SLICE_BYTES)?;
    let warming_requests = pool.answers;
    let cpu_time_before = own_cpu_time()?;
    let began = Instant::now();
    let end = began + arguments.seconds;
    let mut latencies = None;
    match arguments.rate {
        Some(rate) => latencies = Some(open_loop(&mut pool, Schedule::new(began, rate), end)?),
        None if traffic.work == Work::Fill => closed_loop(&mut pool, None)?,
        None => closed_loop(&mut pool, Some(end))?,
    }
    let seconds = began.elapsed().as_secs_f64();
    let cpu_time = own_cpu_time()? - cpu_time_before;

    let requests = pool.answers - warming_requests;
    let mut figures = json!({
        "requests": requests,
        // With those that warmed the connections.
        "http_requests": pool.answers,
        "seconds": seconds,
        "requests_per_second": requests as f64 / seconds,
        "bytes_per_second": (requests * traffic.size) as f64 / seconds,
    });
    match latencies {
        Some(latencies) => figures["latency_us"] = latencies.into_json(arguments.samples),
        // Near 1, the load and not the server may be the limit.
        None => figures["load_core_share"] = json!(cpu_time.as_secs_f64() / seconds),
    }
    Ok(figures)
}
