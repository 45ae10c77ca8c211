//! System calls on a file that do not block their caller: through io_uring, or else on threads.
//!
//! Invariants:
//! - Each call that is pushed has one outcome, which carries the call's id.
//! - At most [`CALLS_IN_FLIGHT_MAX`] calls are between their push and their outcome, so no queue can fill.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, mpsc};

use io_uring::{IoUring, opcode, squeue, types};

use super::call::{Call, CallKind};
use crate::wakeup::Wakeup;

pub const CALLS_IN_FLIGHT_MAX: u32 = 256;
const THREADS: usize = 4;
const PUNCH_HOLE: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;

/// The end of a call.
pub struct Outcome {
    pub id: usize,
    /// For a read or a write, the bytes that were moved.
    pub result: io::Result<u64>,
}

pub enum Engine {
    Ring {
        ring: Box<IoUring>,
        file: File,
    },
    Threads {
        calls: mpsc::Sender<(usize, Call)>,
        outcomes: mpsc::Receiver<Outcome>,
        pool: Arc<ThreadPool>,
    },
}

/// What the threads of an engine have in common.
pub struct ThreadPool {
    file: File,
    /// Each call with its id.
    calls: Mutex<mpsc::Receiver<(usize, Call)>>,
    has_outcomes: Wakeup,
}

impl ThreadPool {
    fn next_call(&self) -> Option<(usize, Call)> {
        self.calls.lock().unwrap().recv().ok()
    }

    /// Runs calls until the engine is dropped.
    fn work(&self, outcomes: &mpsc::Sender<Outcome>) {
        while let Some((id, call)) = self.next_call() {
            // SAFETY: whoever pushed the call vouches for its memory until this outcome has been taken.
            let result = unsafe { run_blocking(call, &self.file) };
            // An engine that has been dropped wants no outcome.
            let _ = outcomes.send(Outcome { id, result });
            self.has_outcomes.set();
        }
    }
}

/// # Safety
/// As for [`Engine::push`].
unsafe fn run_blocking(call: Call, file: &File) -> io::Result<u64> {
    let file = file.as_raw_fd();
    let bytes = call.bytes_at_once() as usize;
    let offset = call.offset.cast_signed();
    // SAFETY: the caller vouches for the memory.
    let result = unsafe {
        match call.kind {
            CallKind::Read => libc::pread(file, call.memory().cast(), bytes, offset),
            CallKind::Write => libc::pwrite(file, call.memory().cast(), bytes, offset),
            CallKind::Flush => libc::fdatasync(file) as isize,
            CallKind::Unmap => libc::fallocate(file, PUNCH_HOLE, offset, call.bytes.cast_signed()) as isize,
        }
    };
    u64::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn ring_entry(call: Call, file: &File) -> squeue::Entry {
    let file = types::Fd(file.as_raw_fd());
    let memory = call.memory();
    let bytes = call.bytes_at_once();
    match call.kind {
        CallKind::Read => opcode::Read::new(file, memory, bytes).offset(call.offset).build(),
        CallKind::Write => opcode::Write::new(file, memory, bytes).offset(call.offset).build(),
        CallKind::Flush => opcode::Fsync::new(file).flags(types::FsyncFlags::DATASYNC).build(),
        CallKind::Unmap => opcode::Fallocate::new(file, call.bytes)
            .offset(call.offset)
            .mode(PUNCH_HOLE)
            .build(),
    }
}

impl Engine {
    /// An engine on io_uring where that works, and otherwise on threads. Containers often forbid io_uring.
    pub fn fastest(file: File) -> io::Result<Self> {
        match IoUring::new(CALLS_IN_FLIGHT_MAX) {
            // Kernels that have this feature have the operations that are used here.
            Ok(ring) if ring.params().is_feature_rw_cur_pos() => Ok(Self::Ring {
                ring: Box::new(ring),
                file,
            }),
            _ => Self::on_threads(file),
        }
    }

    pub fn on_threads(file: File) -> io::Result<Self> {
        let (calls, waiting_calls) = mpsc::channel();
        let (finished, outcomes) = mpsc::channel();
        let pool = Arc::new(ThreadPool {
            file,
            calls: Mutex::new(waiting_calls),
            has_outcomes: Wakeup::new()?,
        });
        for _ in 0..THREADS {
            let pool = pool.clone();
            let finished = finished.clone();
            let thread = std::thread::Builder::new().name("gusli-file".into());
            thread.spawn(move || pool.work(&finished))?;
        }
        Ok(Self::Threads { calls, outcomes, pool })
    }

    /// Queues a call. It starts no later than the next [`Engine::submit`].
    ///
    /// # Safety
    /// The memory stays valid and otherwise unused until the call's outcome has been taken, or else for ever.
    /// Fewer than [`CALLS_IN_FLIGHT_MAX`] calls are in flight.
    pub unsafe fn push(&mut self, id: usize, call: Call) {
        match self {
            Self::Ring { ring, file } => {
                let entry = ring_entry(call, file).user_data(id as u64);
                // SAFETY: the caller vouches for the memory.
                let pushed = unsafe { ring.submission().push(&entry) };
                pushed.expect("the queue has room for every call in flight");
            }
            Self::Threads { calls, .. } => calls.send((id, call)).expect("the pool keeps the receiver"),
        }
    }

    /// Hands the queued calls to the kernel, and returns false if it has not taken all of them yet.
    pub fn submit(&mut self) -> bool {
        let Self::Ring { ring, .. } = self else {
            return true;
        };
        if ring.submission().is_empty() {
            return true;
        }
        ring.submit().is_ok() && ring.submission().is_empty()
    }

    /// Takes the outcome of a call that has ended. This never blocks.
    pub fn next_outcome(&mut self) -> Option<Outcome> {
        match self {
            Self::Ring { ring, .. } => {
                let entry = ring.completion().next()?;
                let code = entry.result();
                Some(Outcome {
                    id: entry.user_data().try_into().expect("the id was a usize"),
                    result: u64::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code)),
                })
            }
            Self::Threads { outcomes, pool, .. } => {
                if let Ok(outcome) = outcomes.try_recv() {
                    return Some(outcome);
                }
                // An outcome may come just before the wakeup is cleared, so there is a second look.
                pool.has_outcomes.clear();
                outcomes.try_recv().ok()
            }
        }
    }

    /// A descriptor that is readable when there may be an outcome.
    pub fn readiness(&self) -> BorrowedFd<'_> {
        match self {
            // SAFETY: the ring owns its descriptor for as long as it is borrowed.
            Self::Ring { ring, .. } => unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) },
            Self::Threads { pool, .. } => pool.has_outcomes.as_fd(),
        }
    }
}
