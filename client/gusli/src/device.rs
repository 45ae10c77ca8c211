//! An open device, driven by its caller.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::backend::{Backend, Dummy, Requests};
use crate::local::Local;
use crate::remote::Remote;
use crate::request::Operation;
use crate::throttle::Cost;
use crate::{Access, Buffer, Completion, DeviceConfig, Error, Location, Options, Rejected, Request};

const SEGMENTS_MAX: usize = 65_536;
const SLEEP_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    pub name: String,
    /// Offsets and lengths are multiples of it.
    pub block_bytes: u32,
    /// When it was opened.
    pub bytes: u64,
    /// It is served in stock Gusli, which has no flush and no unmap.
    pub is_stock: bool,
}

/// One thread's way to a device. Open it once for each thread, or share a [`Background`](crate::Background).
///
/// It makes progress only inside its methods. If its server goes away it connects again and repeats what was in
/// flight; the caller sees a delay.
pub struct Device {
    backend: Box<dyn Backend>,
    pub(crate) requests: Requests,
    info: DeviceInfo,
    pub(crate) options: Options,
    is_read_only: bool,
}

impl Device {
    pub fn open(config: &DeviceConfig, options: &Options) -> Result<Self, Error> {
        if let Some(problem) = config.id_problem() {
            return Err(Error::Config { line: 1, problem });
        }
        let (backend, info): (Box<dyn Backend>, _) = match &config.location {
            Location::File(path) | Location::BlockDevice(path) => Local::open(path, config, options)?,
            Location::Socket(_) | Location::Tcp(_) | Location::Udp(_) => Remote::open(config, options)?,
            dummy @ (Location::Failing | Location::Stuck) => {
                let info = DeviceInfo {
                    name: config.id.clone(),
                    block_bytes: 1,
                    bytes: u64::MAX,
                    is_stock: false,
                };
                (
                    Box::new(Dummy {
                        fails: *dummy == Location::Failing,
                    }),
                    info,
                )
            }
        };
        let is_read_only = config.access == Access::Read;
        Ok(Self {
            backend,
            requests: Requests::new(options),
            info,
            options: options.clone(),
            is_read_only,
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Memory of the kind that this device uses best. Only a stock server refuses what another device has allocated.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::allocate(bytes, self.backend.needs_named_memory())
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
        let (cost, deadline) = (
            Cost::of(&request),
            request.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
        );
        match self.check(&request).and_then(|()| self.take_room(cost, deadline)) {
            Ok(()) => self.requests.add(request, cost, deadline),
            Err(error) => {
                return Err(Rejected {
                    error,
                    request: Box::new(request),
                });
            }
        }
        Ok(())
    }

    #[inline]
    fn check(&self, request: &Request) -> Result<(), Error> {
        let has_data = matches!(request.operation, Operation::Read | Operation::Write);
        if self.is_read_only && !matches!(request.operation, Operation::Read | Operation::Flush) {
            Err(Error::NotPermitted)
        } else if has_data && !(1..=SEGMENTS_MAX).contains(&request.segments.len()) {
            Err(Error::Unsupported("a request has 1 to 65,536 segments"))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn take_room(&mut self, cost: Cost, deadline: Option<Instant>) -> Result<(), Error> {
        if self.requests.throttle.try_take(cost) {
            Ok(())
        } else if !self.options.waits_for_room {
            Err(Error::Throttled)
        } else {
            self.drive(deadline, None, |requests| requests.throttle.try_take(cost))
                .then_some(())
                .ok_or(Error::TimedOut)
        }
    }

    fn turn(&mut self, now: Instant) {
        self.backend.start(&mut self.requests);
        self.backend.reap(&mut self.requests, now);
        self.requests.expire(now);
    }

    /// Returns false if the deadline has passed first.
    pub(crate) fn drive(
        &mut self,
        deadline: Option<Instant>,
        wake: Option<BorrowedFd<'_>>,
        mut is_done: impl FnMut(&mut Requests) -> bool,
    ) -> bool {
        let started = Instant::now();
        let mut now = started;
        loop {
            self.turn(now);
            if is_done(&mut self.requests) {
                return true;
            } else if deadline.is_some_and(|deadline| deadline <= now) {
                return false;
            } else if now - started < self.options.spin {
                std::hint::spin_loop();
            } else {
                let next = deadline.into_iter().chain(self.requests.earliest_deadline()).min();
                self.backend.sleep(
                    &self.requests,
                    wake,
                    next.map_or(SLEEP_MAX, |next| SLEEP_MAX.min(next - now)),
                );
            }
            now = Instant::now();
        }
    }

    /// A completion, if there is one. It never blocks.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.requests.completed.is_empty() {
            self.turn(Instant::now());
        }
        self.requests.completed.pop_front()
    }

    /// The next completion. `None` after the time-out, or when no request is outstanding.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        if self.requests.completed.is_empty() && self.requests.is_expecting() {
            let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
            self.drive(deadline, None, |requests| !requests.completed.is_empty());
        }
        self.requests.completed.pop_front()
    }

    /// Submits a request and waits for it. The completions of others are kept for later.
    /// Its tag must differ from those of the requests that are outstanding.
    pub fn run(&mut self, request: Request) -> Completion {
        let (tag, mut seen) = (request.tag, self.requests.completed.len());
        if let Err(Rejected { error, request }) = self.enqueue(request) {
            return Completion {
                tag,
                result: Err(error),
                request: Some(*request),
            };
        }
        self.drive(None, None, |requests| {
            seen += requests
                .completed
                .range(seen..)
                .take_while(|completion| completion.tag != tag)
                .count();
            seen < requests.completed.len()
        });
        self.requests.completed.remove(seen).expect("it has just been found")
    }

    /// Completes every outstanding request that has this tag, at once, and returns how many there were.
    /// A write that the device already has may still happen.
    pub fn cancel(&mut self, tag: u64) -> usize {
        self.requests.cancel(|own| own == tag)
    }

    /// A request whose completion came without it, now that the device is done with it.
    pub fn reclaim(&mut self) -> Option<Request> {
        if self.requests.reclaimed.is_empty() {
            self.turn(Instant::now());
        }
        self.requests.reclaimed.pop_front()
    }
}

/// Requests that are outstanding may or may not happen.
impl Drop for Device {
    fn drop(&mut self) {
        self.backend.close(&mut self.requests);
    }
}
