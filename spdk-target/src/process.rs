//! Getting the process ready for SPDK, and the few calls to the system that have no safe wrapper.
#![expect(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Once;

use anyhow::Context;
use listenfd::ListenFd;
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The most open files that Linux allows by default.
const FILES_WANTED: u64 = 1 << 20;

/// Blocks SIGINT and SIGTERM. SPDK unblocks them once it handles them, so one that comes early still leads to a clean stop.
pub fn hold_back_stop_signals() {
    // SAFETY: the set is a local, and is initialised before it is used.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        libc::sigaddset(&raw mut signals, libc::SIGINT);
        libc::sigaddset(&raw mut signals, libc::SIGTERM);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
    }
}

/// The sockets of systemd's socket activation, if any. This changes the environment, so call it before any thread starts.
pub fn sockets_from_systemd() -> anyhow::Result<Vec<TcpListener>> {
    let mut passed = ListenFd::from_env();
    let sockets = (0..passed.len()).filter_map(|index| passed.take_tcp_listener(index).transpose());
    let sockets: Result<_, _> = sockets.collect();
    sockets.context("a socket from systemd is not for TCP; give ListenStream= an IP address and a port")
}

/// Ends the process without the destructors of SPDK's libraries, since SPDK's threads may be running.
pub fn exit_now(status: i32) -> ! {
    remove_trace_files(|pid| pid == std::process::id());
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Raises the limit on open files to the hard limit, and beyond that if the process has the privilege.
pub fn raise_file_limit() {
    // `None` stands for no limit.
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    let wanted = hard_limit.map(|limit| limit.max(FILES_WANTED));
    if set_file_limit(wanted).is_err() {
        // With a lower limit, fewer clients can connect, and the log says so when it happens.
        let _ = set_file_limit(hard_limit);
    }
}

fn set_file_limit(limit: Option<u64>) -> Result<(), Errno> {
    let limits = Rlimit {
        current: limit,
        maximum: limit,
    };
    setrlimit(Resource::Nofile, limits)
}

/// Writes a line to syslog, under the name and facility that SPDK uses. This can block.
pub fn syslog(severity: i32, line: &CStr) {
    static OPENED: Once = Once::new();
    // SAFETY: the name lives for ever.
    OPENED.call_once(|| unsafe { libc::openlog(c"spdk".as_ptr(), libc::LOG_PID, libc::LOG_LOCAL7) });
    // SAFETY: the format takes exactly one string.
    unsafe { libc::syslog(severity, c"%s".as_ptr(), line.as_ptr()) };
}

/// Trims a range of a block device. This blocks.
pub fn discard(device: &File, offset: u64, bytes: u64) -> Result<(), Errno> {
    const BLKDISCARD: Opcode = opcode::none(0x12, 119);
    // SAFETY: this request only reads two 64-bit numbers.
    unsafe { ioctl(device, Setter::<BLKDISCARD, [u64; 2]>::new([offset, bytes])) }
}

/// Removes the trace buffers that killed targets have left in /dev/shm.
pub fn remove_abandoned_trace_files() {
    remove_trace_files(|pid| !Path::new(&format!("/proc/{pid}")).exists());
}

fn remove_trace_files(is_unwanted: impl Fn(u32) -> bool) {
    let Ok(entries) = std::fs::read_dir("/dev/shm") else {
        return;
    };
    for entry in entries.flatten() {
        if let Some(name) = entry.file_name().to_str()
            && let Some(digits) = name.strip_prefix("kantele_trace.pid")
            && let Ok(pid) = digits.parse()
            && is_unwanted(pid)
        {
            // The file may be another user's.
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
