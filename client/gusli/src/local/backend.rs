//! Carrying requests out on a local device.
//!
//! Invariants:
//! - A request keeps its buffers until its last call has ended. If the device is closed before that, they are leaked.
//! - A running request's count of calls left is the number of its calls that are waiting or in flight.
#![expect(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use slab::Slab;

use super::call::{Call, CallKind};
use super::engine::{CALLS_IN_FLIGHT_MAX, Engine};
use super::file::LocalFile;
use crate::backend::Backend;
use crate::config::DeviceConfig;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::options::Options;
use crate::request_table::{RequestTable, SlotId};
use crate::wakeup::wait_readable;

/// How long closing waits for the calls in flight.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A call, and the request that it is a step of.
#[derive(Clone, Copy)]
struct Step {
    slot: SlotId,
    call: Call,
}

/// How far a running request has come.
struct Progress {
    calls_left: usize,
    /// The first failure among the request's calls, if there was one.
    result: io::Result<()>,
}

pub struct LocalBackend {
    engine: Engine,
    block_bytes: u64,
    /// Where I/O must end.
    end: u64,
    /// The steps that the engine has no room for yet.
    waiting: VecDeque<Step>,
    /// By the id that the engine knows them by.
    in_flight: Slab<Step>,
    running: HashMap<SlotId, Progress>,
}

impl LocalBackend {
    pub fn open(
        path: &Path,
        config: &DeviceConfig,
        options: &Options,
    ) -> Result<(Box<dyn Backend>, DeviceInfo), Error> {
        let name = path.display().to_string();
        let local = LocalFile::open(path, config).map_err(Error::system(format!("open {name}")))?;
        let info = DeviceInfo {
            name,
            block_bytes: local.block_bytes,
            bytes: local.bytes,
            is_stock: false,
        };
        Ok((Box::new(Self::new(local, options)?), info))
    }

    fn new(local: LocalFile, options: &Options) -> Result<Self, Error> {
        let engine = if options.fast_paths {
            Engine::fastest(local.file)
        } else {
            Engine::on_threads(local.file)
        };
        Ok(Self {
            engine: engine.map_err(Error::system("start threads"))?,
            block_bytes: local.block_bytes.into(),
            end: local.end,
            waiting: VecDeque::new(),
            in_flight: Slab::new(),
            running: HashMap::new(),
        })
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < CALLS_IN_FLIGHT_MAX as usize
    }

    /// Turns the next queued request into waiting steps, or fails it. Returns false if no request is queued.
    fn plan_next(&mut self, requests: &mut RequestTable) -> bool {
        let Some((slot, request)) = requests.next_queued() else {
            return false;
        };
        let calls = Call::all_of(request);
        assert!(!calls.is_empty(), "the device has checked that there are segments");
        if !calls.iter().all(|call| call.fits(self.block_bytes, self.end)) {
            requests.fail_next(Error::BadRange);
            return true;
        }
        let progress = Progress {
            calls_left: calls.len(),
            result: Ok(()),
        };
        self.running.insert(slot, progress);
        self.waiting.extend(calls.into_iter().map(|call| Step { slot, call }));
        requests.start_next();
        true
    }

    /// What is left to do of a call that has ended with this result. The kernel may move less than it was asked for.
    fn rest_of(&self, call: Call, result: io::Result<u64>) -> io::Result<Option<Call>> {
        let done = match (call.kind, result) {
            // An unmap is a hint.
            (CallKind::Unmap, Err(error)) if error.kind() == io::ErrorKind::Unsupported => return Ok(None),
            (_, Err(error)) => return Err(error),
            (CallKind::Flush | CallKind::Unmap, Ok(_)) => return Ok(None),
            (CallKind::Read | CallKind::Write, Ok(done)) => done,
        };
        let rest = call.after(done);
        if rest.bytes == 0 {
            return Ok(None);
        }
        if call.kind == CallKind::Write && done == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        let has_reached_end = done == 0 || !done.is_multiple_of(self.block_bytes);
        if call.kind == CallKind::Read && has_reached_end {
            // Past its end a file reads as zeros, as its holes do.
            let bytes = usize::try_from(rest.bytes).expect("the bytes are within a buffer");
            // SAFETY: this is the end of a buffer that its request owns, and the kernel is done with it.
            unsafe { rest.memory().write_bytes(0, bytes) };
            return Ok(None);
        }
        Ok(Some(rest))
    }

    /// Notes that a call of a request is over. After the last one, the request finishes.
    fn finish_call(&mut self, slot: SlotId, result: io::Result<()>, requests: &mut RequestTable) {
        let progress = self.running.get_mut(&slot).expect("the request is running");
        progress.calls_left -= 1;
        if progress.result.is_ok() {
            progress.result = result;
        }
        if progress.calls_left == 0 {
            let progress = self.running.remove(&slot).expect("the request is running");
            requests.finish(slot, progress.result.map_err(Error::system("do I/O on the file")));
        }
    }
}

impl Backend for LocalBackend {
    fn start(&mut self, requests: &mut RequestTable) {
        while self.has_room() {
            if let Some(step) = self.waiting.pop_front() {
                let id = self.in_flight.insert(step);
                // SAFETY: the request keeps its buffers until its last call has ended; `close` leaks them otherwise.
                unsafe { self.engine.push(id, step.call) };
            } else if !self.plan_next(requests) {
                break;
            }
        }
        self.engine.submit();
    }

    fn reap(&mut self, requests: &mut RequestTable, _: Instant) {
        while let Some(outcome) = self.engine.next_outcome() {
            let Step { slot, call } = self.in_flight.remove(outcome.id);
            match self.rest_of(call, outcome.result) {
                Ok(Some(rest)) => self.waiting.push_front(Step { slot, call: rest }),
                Ok(None) => self.finish_call(slot, Ok(()), requests),
                Err(error) => self.finish_call(slot, Err(error), requests),
            }
        }
    }

    fn sleep(&mut self, requests: &RequestTable, wake: Option<BorrowedFd<'_>>, limit: Duration) {
        let has_unstarted = !self.waiting.is_empty() || requests.next_queued().is_some();
        if has_unstarted && self.has_room() {
            return;
        }
        let has_kernel_everything = self.engine.submit();
        if has_kernel_everything {
            wait_readable([Some(self.engine.readiness()), wake], limit);
        }
    }

    fn close(&mut self, requests: &mut RequestTable) {
        let started = Instant::now();
        while !self.in_flight.is_empty() {
            let Some(time_left) = CLOSE_TIMEOUT.checked_sub(started.elapsed()) else {
                return requests.leak();
            };
            self.engine.submit();
            wait_readable([Some(self.engine.readiness()), None], time_left);
            self.reap(requests, started);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::buffer::Buffer;
    use crate::region::Backing;
    use crate::request::Request;
    use crate::throttle::Cost;

    #[test]
    fn closing_gives_up_on_a_call_that_never_ends_and_keeps_its_memory() {
        let options = Options::default();
        let local = LocalFile {
            file: tempfile::tempfile().unwrap(),
            block_bytes: 1,
            bytes: 0,
            end: 4096,
        };
        let mut backend = LocalBackend::new(local, &options).unwrap();
        let buffer = Buffer::allocate(4096, Backing::Sealed).unwrap();
        let region = Arc::downgrade(&buffer.region);
        let request = Request::read(0, buffer);
        let cost = Cost::of(&request);
        let mut requests = RequestTable::new(&options);
        requests.add(request, cost, None);

        // The call counts as in flight, but the engine never gets it.
        assert!(backend.plan_next(&mut requests));
        backend.in_flight.insert(backend.waiting.pop_front().unwrap());
        backend.close(&mut requests);
        drop(requests);
        assert_eq!(region.strong_count(), 1);
    }
}
