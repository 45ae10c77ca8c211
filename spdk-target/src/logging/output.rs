//! Writing the log to stderr and to syslog.
//!
//! Invariants:
//! - No caller ever waits for a reader: a line that finds no room is dropped.
//! - Each line that stderr misses is counted, and a later line says how many there were.

use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::repeats::Repeats;
use super::syslog::Syslog;
use crate::process;

/// A pipe that is ready takes this much without blocking.
const WRITE_BYTES_MAX: usize = 4096;

static DROPPED: AtomicU64 = AtomicU64::new(0);
static REPEATS: LazyLock<Mutex<Repeats>> = LazyLock::new(Mutex::default);
/// The lines that stderr has had no room for since it last said so. The lock also keeps lines from mixing.
static UNWRITTEN: Mutex<u64> = Mutex::new(0);
static SYSLOG: LazyLock<Syslog> = LazyLock::new(|| Syslog::start(process::syslog));

/// Starts the thread that writes to syslog. Call this before any thread is bound to a reactor's core.
pub fn start() {
    LazyLock::force(&SYSLOG);
}

/// The number of lines that were repeats, or that stderr had no room for.
pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// Whether a line should be logged, or has come too often. `site` is the place in the code that it comes from.
pub fn admits(site: impl Hash, text: &str) -> bool {
    let mut repeats = REPEATS.lock().unwrap();
    let left_out = repeats.advance_to(Instant::now());
    if left_out > 0 {
        to_stderr(&format!("{left_out} lines were left out of the log as repeats\n"));
    }
    let is_admitted = repeats.admits(site, text);
    if !is_admitted {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
    is_admitted
}

/// Writes a line to stderr, or counts the line if stderr has no room for it.
pub fn to_stderr(line: &str) {
    let mut unwritten = UNWRITTEN.lock().unwrap();
    if *unwritten > 0 {
        let notice = format!("{unwritten} lines of the log were lost, since nobody read it\n");
        if try_write(&notice) {
            *unwritten = 0;
        }
    }
    if !try_write(line) {
        *unwritten += 1;
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

/// Writes to stderr for as long as that cannot block, and returns whether all of the text was written.
fn try_write(text: &str) -> bool {
    let stderr = std::io::stderr();
    let no_wait = Timespec::default();
    for piece in text.as_bytes().chunks(WRITE_BYTES_MAX) {
        let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
        let has_room = poll(&mut polled, Some(&no_wait)).is_ok() && polled[0].revents() == PollFlags::OUT;
        if !has_room || rustix::io::write(&stderr, piece).is_err() {
            return false;
        }
    }
    true
}

/// Queues a line for syslog, unless the queue is full.
pub fn to_syslog(severity: i32, line: &str) {
    SYSLOG.send(severity, line);
}
