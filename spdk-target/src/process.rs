//! Getting the process ready for SPDK, and the few calls to the system that have no safe wrapper.
#![expect(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::path::Path;
use std::sync::Once;

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The most that Linux allows by default.
const FILES_WANTED: u64 = 1 << 20;
/// The most that a socket address holds.
const RPC_SOCKET_BYTES_MAX: usize = 107;

/// SPDK unblocks them once it handles them, so one that comes during the start still leads to a clean stop.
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

/// Without the destructors of SPDK's libraries, since its threads may be running.
pub fn exit_now(status: i32) -> ! {
    remove_trace_files(|pid| pid == std::process::id());
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Past the hard limit too, where the process has the privilege.
pub fn raise_file_limit() {
    let set = |limit| {
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
    };
    let maximum = getrlimit(Resource::Nofile).maximum;
    // With a lower limit, fewer clients can connect, and the log says so when it happens.
    let _ = set(maximum.map(|maximum| maximum.max(FILES_WANTED))).or_else(|_| set(maximum));
}

/// This can block.
pub fn syslog(severity: i32, line: &CStr) {
    static OPENED: Once = Once::new();
    // SAFETY: the name lives for ever, and the format takes exactly one string.
    unsafe {
        OPENED.call_once(|| libc::openlog(c"spdk".as_ptr(), libc::LOG_PID, libc::LOG_LOCAL7));
        libc::syslog(severity, c"%s".as_ptr(), line.as_ptr());
    }
}

/// Trims a range of a block device. This blocks.
pub fn discard(device: &File, offset: u64, bytes: u64) -> Result<(), Errno> {
    const BLKDISCARD: Opcode = opcode::none(0x12, 119);
    // SAFETY: this request only reads two 64-bit numbers.
    unsafe { ioctl(device, Setter::<BLKDISCARD, [u64; 2]>::new([offset, bytes])) }
}

/// SPDK leaves its trace buffer in /dev/shm when it is killed.
pub fn remove_trace_files(is_stale: impl Fn(u32) -> bool) {
    for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        let pid = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix("kantele_trace.pid")?.parse().ok());
        if pid.is_some_and(&is_stale) {
            // It may be another user's.
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// SPDK 20.07 would run on without its RPC server, and any version deletes whatever has the socket's name.
pub fn check_rpc_socket(socket: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};

    if socket.as_os_str().len() > RPC_SOCKET_BYTES_MAX {
        bail!("the path of the RPC socket {socket:?} is longer than {RPC_SOCKET_BYTES_MAX} bytes");
    } else if socket
        .symlink_metadata()
        .is_ok_and(|found| !found.file_type().is_socket())
    {
        bail!("the RPC socket {socket:?} would replace a file that is not a socket");
    }
    let lock = socket.with_added_extension("lock");
    let existed = lock.exists();
    let file = File::options().create(true).append(true).mode(0o600).open(&lock);
    if file
        .with_context(|| format!("cannot use the RPC socket {socket:?}; choose another with -r"))?
        .try_lock()
        .is_err()
    {
        bail!("the RPC socket {socket:?} is in use by another target; choose another with -r");
    }
    if !existed {
        std::fs::remove_file(lock)?;
    }
    Ok(())
}

/// Whether this very process does.
pub fn listens_on(socket: &Path) -> bool {
    let owner = std::os::unix::net::UnixStream::connect(socket)
        .and_then(|stream| Ok(rustix::net::sockopt::socket_peercred(stream)?));
    owner.is_ok_and(|owner| owner.pid == rustix::process::getpid())
}
