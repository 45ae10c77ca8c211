//! An open device, driven by its caller.
//!
//! A request is checked, takes room from the throttle, and is queued in the request table. Each turn lets the backend
//! start queued requests and finish those that are done. Every way of waiting is [`Device::drive`], which takes turns.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::backend::Backend;
use crate::buffer::Buffer;
use crate::config::{Access, DeviceConfig, Location};
use crate::dummy::DummyBackend;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::local::LocalBackend;
use crate::options::Options;
use crate::remote::RemoteBackend;
use crate::request::{Completion, Operation, Rejected, Request};
use crate::request_table::RequestTable;
use crate::throttle::Cost;

/// The segments of one request: as many as a server takes in a scatter list.
const SEGMENTS_MAX: usize = 65_536;
/// A wait takes a turn at least this often.
const SLEEP_MAX: Duration = Duration::from_secs(1);

/// One thread's way to a device. Open it once for each thread, or share a [`Background`](crate::Background).
///
/// It makes progress only inside its methods. If its server goes away it connects again and repeats what was in
/// flight; the caller sees a delay.
pub struct Device {
    backend: Box<dyn Backend>,
    pub(crate) requests: RequestTable,
    info: DeviceInfo,
    pub(crate) options: Options,
    is_read_only: bool,
}

/// The end of a time-out that starts now. A time-out that is too long for the clock has no end.
#[inline]
fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    let timeout = timeout?;
    Instant::now().checked_add(timeout)
}

impl Device {
    /// Opens a device. For a server's device, this waits for up to [`Options::open_timeout`].
    pub fn open(config: &DeviceConfig, options: &Options) -> Result<Self, Error> {
        if let Err(problem) = config.check_id() {
            return Err(Error::Config { line: 1, problem });
        }
        let (backend, info) = match &config.location {
            Location::File(path) | Location::BlockDevice(path) => LocalBackend::open(path, config, options)?,
            Location::Socket(_) | Location::Tcp(_) | Location::Udp(_) => RemoteBackend::open(config, options)?,
            Location::Failing => DummyBackend::Failing.open(&config.id),
            Location::Stuck => DummyBackend::Stuck.open(&config.id),
        };
        Ok(Self {
            backend,
            requests: RequestTable::new(options),
            info,
            options: options.clone(),
            is_read_only: config.access == Access::Read,
        })
    }

    /// The device's name and shape.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Allocates memory of the kind that this device uses best.
    /// Only a stock server refuses memory that another device has allocated.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::allocate(bytes, self.info.backing())
    }

    /// Starts a request. Its completion comes from [`Device::poll`] or [`Device::wait`].
    pub fn submit(&mut self, request: Request) -> Result<(), Rejected> {
        self.enqueue(request)?;
        self.backend.start(&mut self.requests);
        Ok(())
    }

    /// As [`Device::submit`], but the request starts only with the next call that submits, waits, or polls and finds
    /// no completion ready. Starting many at once is much cheaper.
    #[inline]
    pub fn enqueue(&mut self, request: Request) -> Result<(), Rejected> {
        let cost = Cost::of(&request);
        let deadline = deadline_after(request.timeout);
        if let Err(error) = self.check(&request) {
            return Err(Rejected::new(request, error));
        }
        if let Err(error) = self.take_room(cost, deadline) {
            return Err(Rejected::new(request, error));
        }
        self.requests.add(request, cost, deadline);
        Ok(())
    }

    /// Checks what holds for every kind of device. Ranges are checked by the backend, or by its server.
    #[inline]
    fn check(&self, request: &Request) -> Result<(), Error> {
        let changes_device = matches!(request.operation, Operation::Write | Operation::Unmap { .. });
        if self.is_read_only && changes_device {
            return Err(Error::NotPermitted);
        }
        let has_data = matches!(request.operation, Operation::Read | Operation::Write);
        if has_data && !(1..=SEGMENTS_MAX).contains(&request.segments.len()) {
            return Err(Error::Unsupported("a request has 1 to 65,536 segments"));
        }
        Ok(())
    }

    /// Takes a request's cost from the throttle, and waits for room if the options say so.
    #[inline]
    fn take_room(&mut self, cost: Cost, deadline: Option<Instant>) -> Result<(), Error> {
        if self.requests.throttle.try_take(cost) {
            return Ok(());
        }
        if !self.options.waits_for_room {
            return Err(Error::Throttled);
        }
        let has_taken = self.drive(deadline, None, |requests| requests.throttle.try_take(cost));
        if has_taken { Ok(()) } else { Err(Error::TimedOut) }
    }

    /// Does whatever can be done without blocking.
    fn turn(&mut self, now: Instant) {
        self.backend.start(&mut self.requests);
        self.backend.reap(&mut self.requests, now);
        self.requests.expire(now);
    }

    /// Takes turns until `is_done` says so, and returns false if the deadline has passed first.
    /// It spins for a while, and then sleeps between turns. A readable `wake` ends such a sleep.
    pub(crate) fn drive(
        &mut self,
        deadline: Option<Instant>,
        wake: Option<BorrowedFd<'_>>,
        mut is_done: impl FnMut(&mut RequestTable) -> bool,
    ) -> bool {
        let started = Instant::now();
        let mut now = started;
        loop {
            self.turn(now);
            if is_done(&mut self.requests) {
                return true;
            }
            if deadline.is_some_and(|deadline| deadline <= now) {
                return false;
            }
            if now - started < self.options.spin {
                std::hint::spin_loop();
            } else {
                let mut limit = SLEEP_MAX;
                for end in [deadline, self.requests.earliest_deadline()].into_iter().flatten() {
                    limit = limit.min(end - now);
                }
                self.backend.sleep(&self.requests, wake, limit);
            }
            now = Instant::now();
        }
    }

    /// Returns a completion, if there is one. This never blocks.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.requests.completed.is_empty() {
            self.turn(Instant::now());
        }
        self.requests.completed.pop_front()
    }

    /// Waits for the next completion. Returns `None` after the time-out, or when no request is outstanding.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        if self.requests.completed.is_empty() && self.requests.is_expecting() {
            self.drive(deadline_after(timeout), None, |requests| !requests.completed.is_empty());
        }
        self.requests.completed.pop_front()
    }

    /// Submits a request and waits for it. The completions of other requests are kept for later.
    /// The request's tag must differ from those of the requests that are outstanding.
    pub fn run(&mut self, request: Request) -> Completion {
        let tag = request.tag;
        // The completions before this place are those of other requests.
        let mut place = self.requests.completed.len();
        if let Err(rejected) = self.enqueue(request) {
            return rejected.into_completion();
        }
        self.drive(None, None, |requests| {
            while let Some(completion) = requests.completed.get(place) {
                if completion.tag == tag {
                    return true;
                }
                place += 1;
            }
            false
        });
        let own = self.requests.completed.remove(place);
        own.expect("the completion has just been found")
    }

    /// Completes every outstanding request that has this tag, at once, and returns how many there were.
    /// A write that the device already has may still happen.
    pub fn cancel(&mut self, tag: u64) -> usize {
        self.requests.cancel(|own| own == tag)
    }

    /// Returns a request whose completion came without it, now that the device is done with it. This never blocks.
    pub fn reclaim(&mut self) -> Option<Request> {
        if self.requests.reclaimed.is_empty() {
            self.turn(Instant::now());
        }
        self.requests.reclaimed.pop_front()
    }
}

/// Closes the device. Requests that are outstanding may or may not happen.
impl Drop for Device {
    fn drop(&mut self) {
        self.backend.close(&mut self.requests);
    }
}
