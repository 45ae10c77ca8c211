//! The deadline and the cancellation of a call, and the waits that heed them.
//!
//! A control belongs to the thread that runs its call, since the HTTP library has no way to pass one to its socket.
//! Helper threads take over the control of the call that they work for.

use std::cell::RefCell;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::s3::error::Error;

/// How soon a waiting call notices that it has been cancelled.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

pub struct Control {
    is_cancelled: AtomicBool,
    deadline: Option<Instant>,
    /// The control of the call that this one's work is a step of.
    outer: Option<Arc<Control>>,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Control>>> = const { RefCell::new(None) };
}

impl Control {
    pub fn new(timeout: Option<Duration>) -> Arc<Self> {
        Arc::new(Self {
            is_cancelled: AtomicBool::new(false),
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            outer: None,
        })
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.is_cancelled.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Error::TimedOut);
        }
        self.outer.as_deref().map_or(Ok(()), Self::check)
    }
}

/// For the command: ends the calls that any number of its own threads are making.
#[doc(hidden)]
pub struct Cancellation(Arc<Control>);

impl Default for Cancellation {
    fn default() -> Self {
        Self(Control::new(None))
    }
}

impl Cancellation {
    /// Runs `work`, whose calls on this thread then heed the cancellation.
    pub fn cover<T>(&self, work: impl FnOnce() -> T) -> T {
        under(Some(self.0.clone()), work)
    }

    pub fn cancel(&self) {
        self.0.cancel();
    }

    pub fn check(&self) -> Result<(), Error> {
        self.0.check()
    }
}

pub fn current() -> Option<Arc<Control>> {
    CURRENT.with_borrow(Clone::clone)
}

/// Runs `work` under a control, or under none.
pub fn under<T>(control: Option<Arc<Control>>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<Control>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }
    let _restore = Restore(CURRENT.replace(control));
    work()
}

/// Runs a step of this thread's call, which has a deadline of its own too.
pub fn within<T>(time_max: Duration, step: impl FnOnce() -> T) -> T {
    let control = Control {
        is_cancelled: AtomicBool::new(false),
        deadline: Some(Instant::now() + time_max),
        outer: current(),
    };
    under(Some(Arc::new(control)), step)
}

/// Fails if this thread's call has been cancelled, or is past its deadline.
pub fn check() -> Result<(), Error> {
    CURRENT.with_borrow(|control| control.as_deref().map_or(Ok(()), Control::check))
}

pub fn sleep(duration: Duration) -> Result<(), Error> {
    let began = Instant::now();
    while let Some(left) = duration.checked_sub(began.elapsed()) {
        check()?;
        std::thread::sleep(left.min(CHECK_INTERVAL));
    }
    Ok(())
}

/// Takes a lock whose holder may be waiting for the server.
pub fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>, Error> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => sleep(Duration::from_micros(200))?,
        }
    }
}

/// Waits until a descriptor is ready, for at most `timeout`.
pub fn until_ready(descriptor: BorrowedFd<'_>, flags: PollFlags, timeout: Duration) -> io::Result<()> {
    let began = Instant::now();
    while let Some(left) = timeout.checked_sub(began.elapsed()) {
        check().map_err(io::Error::other)?;
        let slice = Timespec::try_from(left.min(CHECK_INTERVAL)).expect("it is short");
        match poll(&mut [PollFd::new(&descriptor, flags)], Some(&slice)) {
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
    Err(no_progress(timeout))
}

pub fn no_progress(timeout: Duration) -> io::Error {
    let message = format!("timeout: nothing has moved for {timeout:?}");
    io::Error::new(io::ErrorKind::TimedOut, message)
}
