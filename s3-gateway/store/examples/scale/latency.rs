//! The phase on a device that takes time, where the committer's waits bound the rate of PUTs.

use std::time::{Duration, Instant};

use crate::bench::{Bench, Result};
use crate::disk::{FLUSHES, LATENCY, Latency};

/// About what a drive with a volatile cache takes.
const DRIVE: Latency = Latency {
    write: Duration::from_micros(50),
    flush: Duration::from_micros(1000),
};
/// How many PUTs are under way at once, and how many there are in all.
const RUNS: [(u64, u64); 4] = [(1, 300), (16, 3000), (64, 12_000), (256, 30_000)];

pub fn run(path: &str) -> Result {
    println!(
        "a device that writes in {:?} and flushes in {:?}",
        DRIVE.write, DRIVE.flush
    );
    let bench = Bench::open(path)?;
    bench.create_bucket()?;
    LATENCY.set(Some(DRIVE));
    let mut first = 0;
    for (clients, puts) in RUNS {
        let flushes_before = FLUSHES.get();
        let began = Instant::now();
        bench.put_all(clients, first..first + puts)?;
        let rate = puts as f64 / began.elapsed().as_secs_f64();
        let flushes = (FLUSHES.get() - flushes_before) as f64 / puts as f64;
        println!("  PUTs, {clients} at a time: {rate:.0} a second, {flushes:.3} flushes for each");
        first += puts;
    }
    bench.close();
    Ok(())
}
