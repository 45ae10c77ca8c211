//! The store at scale. With millions of 4 KiB objects with 40-byte keys: memory, restart time, PUT rate, metadata
//! written, lookups, listings, and how long a checkpoint or an opening holds up its thread.
//! With uploads of 10,000 parts: how long a change does.
//! On a device with latency: the PUT rate.
//!
//!     cargo run --release -p kantele-store --example scale [OBJECTS | parts | latency]...
//!     cargo run --release -p kantele-store --example scale commits [OBJECTS]...
//!
//! The second form only times the committer, while a store grows to that size: a million objects by default.
//! It does so twice: with the clients on the committer's thread, and on another.
//! Restarts and PUT rates are by the wall clock, and other times are the thread's CPU time.
//! The device is a sparse file in the temporary directory, read from the page cache.
//! Each phase is a process of its own, so that a restart starts from an empty heap as a real one does.

// The target's own allocator, since it decides both the memory and the longest slices.
#[path = "../../../../src/allocator.rs"]
mod allocator;
mod bench;
mod clock;
mod disk;
mod duties;
mod latency;
mod objects;
mod parts;
mod polls;

use std::process::Command;

use bench::Result;

const DEVICE_BYTES: u64 = 1 << 40;
const DEFAULT_CASES: [&str; 5] = ["100000", "1000000", "10000000", "parts", "latency"];
const DEFAULT_COMMITS: &str = "1000000";

fn run_phase(phase: &str, path: &str, case: &str) -> Result {
    allocator::avoid_long_pauses();
    std::thread::spawn(allocator::trim_for_ever);
    match phase {
        "fill" => objects::fill(path, case.parse()?),
        "writes" => objects::write_steadily(path, case.parse()?),
        "clean" => objects::restart_cleanly(path, case.parse()?),
        "crash" => objects::restart_after_crash(path, case.parse()?),
        "watched" => objects::restart_watched(path),
        "commits" => objects::time_commits(path, case.parse()?),
        "afar" => objects::time_commits_from_afar(path, case.parse()?),
        "parts" => parts::run(path),
        "latency" => latency::run(path),
        _ => Err(format!("there is no phase {phase:?}").into()),
    }
}

fn run_case(case: &str) -> Result {
    match case {
        "parts" => {
            println!("uploads of 10,000 parts");
            run_phases(&["parts"], case)
        }
        "latency" => run_phases(&["latency"], case),
        _ => {
            println!("{case} objects");
            run_phases(&["fill", "writes", "clean", "crash", "watched"], case)
        }
    }
}

fn time_commits(objects: &str) -> Result {
    println!("{objects} objects");
    run_phases(&["commits"], objects)?;
    run_phases(&["afar"], objects)
}

/// Runs the phases of a case, one after the other, on a new device.
fn run_phases(phases: &[&str], case: &str) -> Result {
    let device = tempfile::NamedTempFile::new()?;
    device.as_file().set_len(DEVICE_BYTES)?;
    for phase in phases {
        let mut child = Command::new(std::env::current_exe()?);
        child.args(["--phase", phase]).arg(device.path()).arg(case);
        if !child.status()?.success() {
            return Err(format!("the phase {phase:?} failed").into());
        }
    }
    Ok(())
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [flag, phase, path, case] if flag == "--phase" => run_phase(phase, path, case),
        [mode] if mode == "commits" => time_commits(DEFAULT_COMMITS),
        [mode, sizes @ ..] if mode == "commits" => sizes.iter().try_for_each(|size| time_commits(size)),
        [] => DEFAULT_CASES.into_iter().try_for_each(run_case),
        cases => cases.iter().try_for_each(|case| run_case(case)),
    }
}
