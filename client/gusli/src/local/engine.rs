//! System calls on a file that do not block their caller: through io_uring, or else on threads.
#![expect(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};

use io_uring::{IoUring, opcode, types};
use rustix::event::{EventfdFlags, eventfd};

/// Calls in flight.
pub const DEPTH: u32 = 256;
const THREADS: usize = 4;
/// One call moves less than 2 GiB, and direct I/O must stay aligned.
const CALL_BYTES_MAX: u64 = 1 << 30;
const PUNCH_HOLE: i32 = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    Flush,
    Unmap,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    /// With exposed provenance.
    pub address: usize,
    pub bytes: u64,
    pub offset: u64,
}

impl Call {
    fn memory(self) -> (*mut u8, u32) {
        (
            std::ptr::with_exposed_provenance_mut(self.address),
            self.bytes.min(CALL_BYTES_MAX).try_into().expect("it is capped"),
        )
    }

    /// # Safety
    /// As for [`Engine::push`].
    unsafe fn run(self, file: &File) -> io::Result<u64> {
        let (file, (memory, bytes), offset) = (file.as_raw_fd(), self.memory(), self.offset.cast_signed());
        // SAFETY: the caller vouches for the memory.
        let result = unsafe {
            match self.kind {
                Kind::Read => libc::pread(file, memory.cast(), bytes as usize, offset),
                Kind::Write => libc::pwrite(file, memory.cast(), bytes as usize, offset),
                Kind::Flush => libc::fdatasync(file) as isize,
                Kind::Unmap => libc::fallocate(file, PUNCH_HOLE, offset, self.bytes.cast_signed()) as isize,
            }
        };
        u64::try_from(result).map_err(|_| io::Error::last_os_error())
    }
}

type Outcome = (usize, io::Result<u64>);

pub enum Engine {
    Ring(Box<IoUring>, File),
    Threads {
        calls: mpsc::Sender<(usize, Call)>,
        outcomes: mpsc::Receiver<Outcome>,
        ready: Arc<OwnedFd>,
    },
}

impl Engine {
    pub fn new(file: File, tries_ring: bool) -> io::Result<Self> {
        // Containers often forbid io_uring. Kernels that have this feature have the operations that are used here.
        if let Some(Ok(ring)) = tries_ring.then(|| IoUring::new(DEPTH))
            && ring.params().is_feature_rw_cur_pos()
        {
            return Ok(Self::Ring(Box::new(ring), file));
        }
        let ((calls, queue), (finished, outcomes)) = (mpsc::channel::<(usize, Call)>(), mpsc::channel());
        let (shared, ready) = (
            Arc::new((Mutex::new(queue), file)),
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
        );
        for _ in 0..THREADS {
            let (shared, finished, ready) = (shared.clone(), finished.clone(), ready.clone());
            std::thread::Builder::new().name("gusli-file".into()).spawn(move || {
                let next = || shared.0.lock().unwrap().recv().ok();
                while let Some((id, call)) = next() {
                    // SAFETY: whoever pushed the call vouches for its memory until this outcome has been taken.
                    let _ = finished.send((id, unsafe { call.run(&shared.1) }));
                    let _ = rustix::io::write(&*ready, &1u64.to_ne_bytes());
                }
            })?;
        }
        Ok(Self::Threads { calls, outcomes, ready })
    }

    /// # Safety
    /// The memory stays valid and otherwise unused until the call's outcome has been taken, or else for ever.
    /// Fewer than [`DEPTH`] calls are in flight.
    pub unsafe fn push(&mut self, id: usize, call: Call) {
        let (ring, file) = match self {
            Self::Ring(ring, file) => (ring, types::Fd(file.as_raw_fd())),
            Self::Threads { calls, .. } => {
                return calls.send((id, call)).expect("the threads run until the engine goes");
            }
        };
        let (memory, bytes) = call.memory();
        let entry = match call.kind {
            Kind::Read => opcode::Read::new(file, memory, bytes).offset(call.offset).build(),
            Kind::Write => opcode::Write::new(file, memory, bytes).offset(call.offset).build(),
            Kind::Flush => opcode::Fsync::new(file).flags(types::FsyncFlags::DATASYNC).build(),
            Kind::Unmap => opcode::Fallocate::new(file, call.bytes)
                .offset(call.offset)
                .mode(PUNCH_HOLE)
                .build(),
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { ring.submission().push(&entry.user_data(id as u64)) }
            .expect("the queue has room for every call in flight");
    }

    /// Returns false if the kernel has not taken everything yet.
    pub fn submit(&mut self) -> bool {
        let Self::Ring(ring, _) = self else { return true };
        ring.submission().is_empty() || (ring.submit().is_ok() && ring.submission().is_empty())
    }

    pub fn next_outcome(&mut self) -> Option<Outcome> {
        match self {
            Self::Ring(ring, _) => ring.completion().next().map(|entry| {
                let result = u64::try_from(entry.result()).map_err(|_| io::Error::from_raw_os_error(-entry.result()));
                (entry.user_data().try_into().expect("it is an id of ours"), result)
            }),
            Self::Threads { outcomes, ready, .. } => outcomes.try_recv().ok().or_else(|| {
                let _ = rustix::io::read(&**ready, &mut [0; 8]);
                outcomes.try_recv().ok()
            }),
        }
    }

    /// It is readable when there may be an outcome.
    pub fn readiness(&self) -> BorrowedFd<'_> {
        match self {
            // SAFETY: the ring owns its descriptor for as long as it is borrowed.
            Self::Ring(ring, _) => unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) },
            Self::Threads { ready, .. } => ready.as_fd(),
        }
    }
}
