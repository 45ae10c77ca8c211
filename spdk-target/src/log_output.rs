//! Where log lines go. No caller ever waits for a reader: a line that finds no room is dropped, and counted.

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::log_repeats::Repeats;

/// A pipe that is ready takes this much without blocking.
const WRITE_BYTES_MAX: usize = 4096;
const SYSLOG_BACKLOG_MAX: usize = 1024;

static DROPPED: AtomicU64 = AtomicU64::new(0);
static REPEATS: LazyLock<Mutex<Repeats>> = LazyLock::new(Mutex::default);
/// The lines that stderr has had no room for since its last one.
static UNWRITTEN: Mutex<u64> = Mutex::new(0);
static SYSLOG: LazyLock<mpsc::SyncSender<(i32, CString)>> = LazyLock::new(|| {
    let (sender, lines) = mpsc::sync_channel::<(i32, CString)>(SYSLOG_BACKLOG_MAX);
    let forward = move || {
        lines
            .into_iter()
            .for_each(|(severity, line)| crate::process::syslog(severity, &line))
    };
    // Without the thread, stderr still has every line.
    let _ = std::thread::Builder::new().name("syslog".into()).spawn(forward);
    sender
});

/// Call this before any thread is bound to a reactor's core.
pub fn start() {
    LazyLock::force(&SYSLOG);
}

/// The lines that were repeats, or that stderr had no room for.
pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// Whether a line should be logged, or has come too often.
pub fn admits(site: impl std::hash::Hash, text: &str) -> bool {
    let mut repeats = REPEATS.lock().unwrap();
    let left_out = repeats.turn(Instant::now());
    if left_out > 0 {
        to_stderr(&format!("{left_out} lines were left out of the log as repeats\n"));
    }
    let is_admitted = repeats.admits(site, text);
    DROPPED.fetch_add((!is_admitted).into(), Ordering::Relaxed);
    is_admitted
}

fn try_write(text: &str) -> bool {
    let stderr = std::io::stderr();
    text.as_bytes().chunks(WRITE_BYTES_MAX).all(|piece| {
        let mut wanted = [PollFd::new(&stderr, PollFlags::OUT)];
        let is_ready = poll(&mut wanted, Some(&Timespec::default())).is_ok() && wanted[0].revents() == PollFlags::OUT;
        is_ready && rustix::io::write(&stderr, piece).is_ok()
    })
}

pub fn to_stderr(line: &str) {
    let mut unwritten = UNWRITTEN.lock().unwrap();
    if *unwritten > 0
        && try_write(&format!(
            "{unwritten} lines of the log were lost, since nobody read it\n"
        ))
    {
        *unwritten = 0;
    }
    if !try_write(line) {
        *unwritten += 1;
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

pub fn to_syslog(severity: i32, line: &str) {
    if let Ok(line) = CString::new(line) {
        let _ = SYSLOG.try_send((severity, line));
    }
}
