//! The phases with millions of small objects. Each takes the store as the one before has left it.

use std::cell::Cell;
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

use kantele_runtime::{spawn, to_usize};

use crate::bench::{Bench, CLIENTS, Result, key, scrambled};
use crate::disk::{LATENCY, Latency, METADATA_BYTES};
use crate::{clock, duties, polls};

/// What the checkpoint and the log hold for each object.
const RECORD_BYTES: u64 = 127;
/// A steady run of PUTs has at least so many, and spans at least four checkpoints.
const STEADY_PUTS_MIN: u64 = 1_000_000;
/// A larger store is filled in the order of its keys and has no steady run, which halves the time that it takes.
const THOROUGH_OBJECTS_MAX: u64 = 10_000_000;
const PUTS_BETWEEN_UNMAPS: usize = 250_000;
const LOOKUPS: usize = 200_000;
const PAGES: usize = 2000;
const PAGE_OBJECTS: usize = 1000;

/// Has `put` store so many new objects, by their places in its order. Prints the owner's CPU time for each.
fn time_puts(bench: &Bench, objects: u64, how: &str, put: impl Fn(Range<u64>) -> Result) -> Result {
    let (outcome, spent) = duties::time(|| -> Result {
        for start in (0..objects).step_by(PUTS_BETWEEN_UNMAPS) {
            put(start..objects.min(start + PUTS_BETWEEN_UNMAPS as u64))?;
            bench.unmap_freed_space()?;
        }
        Ok(())
    });
    outcome?;
    for (task, time) in [
        ("committer", spent.committing),
        ("checkpoints and spills", spent.housekeeping),
    ] {
        let micros = time.as_secs_f64() * 1e6 / objects as f64;
        println!("  {task}, {how}: {micros:.2} us for each PUT");
    }
    Ok(())
}

/// Fills a new store in no order, only to time the committer.
pub fn time_commits(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    bench.create_bucket()?;
    time_puts(&bench, objects, "new keys", |numbers| bench.put_all(CLIENTS, numbers))?;
    std::process::exit(0)
}

/// As [`time_commits`], with the clients on another thread.
pub fn time_commits_from_afar(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    bench.create_bucket()?;
    // One thread of clients cannot outrun the committer. Its flushes take time, so that groups are full all the same.
    LATENCY.set(Some(Latency {
        write: Duration::ZERO,
        flush: Duration::from_micros(200),
    }));
    time_puts(&bench, objects, "from another thread", |numbers| {
        bench.put_all_from_afar(4 * CLIENTS, numbers.collect())
    })?;
    std::process::exit(0)
}

/// Fills a new store, and closes it with a checkpoint.
pub fn fill(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    bench.create_bucket()?;
    if objects > THOROUGH_OBJECTS_MAX {
        let mut sorted: Vec<u64> = (0..objects).collect();
        sorted.sort_unstable_by_key(|&number| scrambled(number));
        time_puts(&bench, objects, "keys in order", |places| {
            let numbers: Vec<u64> = places.map(|place| sorted[to_usize(place)]).collect();
            bench.put_all(CLIENTS, numbers.into_iter())
        })?;
    } else {
        time_puts(&bench, objects, "new keys", |numbers| bench.put_all(CLIENTS, numbers))?;
    }
    bench.checkpoint()?;
    report_memory("after filling", objects)?;
    report_lookups(&bench, objects)?;
    bench.close();
    Ok(())
}

/// The most PUTs after a checkpoint that do not make the next one due.
fn puts_per_checkpoint(objects: u64) -> u64 {
    (objects / 16).max((4 << 20) / RECORD_BYTES) - CLIENTS
}

/// The numbers of so many objects that are there already, in no order. So the store keeps its size.
fn overwrites(count: u64, objects: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |_| fastrand::u64(..objects))
}

/// Overwrites objects at full speed, and then one at a time.
pub fn write_steadily(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    if objects <= THOROUGH_OBJECTS_MAX {
        let puts = STEADY_PUTS_MIN.max(4 * puts_per_checkpoint(objects));
        let began = Instant::now();
        bench.put_all(CLIENTS, overwrites(puts, objects))?;
        let rate = puts as f64 / began.elapsed().as_secs_f64();
        println!("  steady PUTs: {rate:.0} a second");
    }

    // Each of these runs is one whole cycle, from the end of a checkpoint to the end of the next.
    bench.checkpoint()?;
    for clients in [CLIENTS, 1] {
        let puts = puts_per_checkpoint(objects);
        let bytes_before = METADATA_BYTES.get();
        bench.put_all(clients, overwrites(puts, objects))?;
        bench.checkpoint()?;
        let bytes = (METADATA_BYTES.get() - bytes_before) / puts;
        println!("  metadata, {clients} at a time: {bytes} bytes for each PUT");
    }
    println!("  waits for a checkpoint: {}", bench.store.status().checkpoint_waits);
    bench.close();
    Ok(())
}

/// Opens the store from its checkpoint, writes further checkpoints, and ends as a crash would.
pub fn restart_cleanly(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    report_restart(&bench, "clean", objects);
    report_memory("after a restart", objects)?;
    report_lookups(&bench, objects)?;
    polls::report("in a checkpoint", || bench.checkpoint())?;
    polls::report("in a checkpoint under load", || {
        overwrite_during_checkpoint(&bench, objects)
    })?;
    report_memory("after that", objects)?;

    // The process dies with the longest log that does not start a checkpoint.
    bench.checkpoint()?;
    bench.put_all(CLIENTS, overwrites(puts_per_checkpoint(objects), objects))?;
    std::process::exit(0)
}

/// Opens the store from its checkpoint and a long log.
pub fn restart_after_crash(path: &str, objects: u64) -> Result {
    let bench = Bench::open(path)?;
    report_restart(&bench, "after a crash", objects);
    std::process::exit(0)
}

/// Opens the store once more. Timing each poll slows that down, so it is not done where the whole is timed.
pub fn restart_watched(path: &str) -> Result {
    let _bench = polls::report("in opening the store", || Bench::open(path))?;
    std::process::exit(0)
}

fn overwrite_during_checkpoint(bench: &Bench, objects: u64) -> Result {
    let store = bench.store.clone();
    let checkpoint = spawn(async move { store.checkpoint().await });
    let puts = Cell::new(0);
    bench.put(CLIENTS, move || {
        if checkpoint.is_finished() {
            return None;
        }
        let number = puts.get();
        puts.set(number + 1);
        Some(number % objects)
    })
}

/// A figure of this process's memory, by the name of its line in the kernel's status file.
fn memory_bytes(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let value = value.ok_or("the kernel does not report memory")?;
    let kibibytes: u64 = value.trim_end_matches("kB").trim().parse()?;
    Ok(kibibytes * 1024)
}

fn report_memory(when: &str, objects: u64) -> Result {
    let now = memory_bytes("RssAnon:")? / objects;
    let peak = memory_bytes("VmHWM:")? / objects;
    println!("  RAM {when}: {now} bytes per object, and {peak} at the peak");
    Ok(())
}

fn report_restart(bench: &Bench, kind: &str, objects: u64) {
    assert_eq!(bench.store.status().objects, objects);
    let per_million = bench.open_time.mul_f64(1e6 / objects as f64);
    println!(
        "  restart {kind}: {:.2?}, {per_million:.2?} per million",
        bench.open_time
    );
}

fn report_lookups(bench: &Bench, objects: u64) -> Result {
    let bucket = bench.bucket()?;
    let keys: Vec<String> = (0..LOOKUPS).map(|_| key(fastrand::u64(..objects))).collect();

    let ((), spent) = clock::time(|| {
        for key in &keys {
            assert!(bench.store.snapshot().object(&bucket, key).is_some());
        }
    });
    println!("  lookup: {:.2?}", spent.div_f64(LOOKUPS as f64));

    let ((), spent) = clock::time(|| {
        for start in &keys[..PAGES] {
            let snapshot = bench.store.snapshot();
            for object in snapshot.objects(&bucket, start.as_bytes()).take(PAGE_OBJECTS) {
                black_box((object.key(), object.attributes(), object.content.bytes()));
            }
        }
    });
    println!("  listing page of {PAGE_OBJECTS}: {:.0?}", spent.div_f64(PAGES as f64));
    Ok(())
}
