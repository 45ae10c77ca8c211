//! A file or a kernel block device, with no server.
#![expect(unsafe_code)]

mod engine;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use self::engine::{Call, DEPTH, Engine, Kind};
use crate::backend::{Backend, Requests, wait_readable};
use crate::request::Operation;
use crate::{Access, DeviceConfig, DeviceInfo, Error, Location, Options, Request};

const DIRECT_FILE_BLOCK_BYTES: u32 = 4096;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Local {
    engine: Engine,
    block_bytes: u64,
    /// A file may grow as far as an offset can go.
    end: u64,
    /// Each with the slot of its request.
    waiting: VecDeque<(usize, Call)>,
    in_flight: Vec<Option<(usize, Call)>>,
    free_ids: Vec<usize>,
    /// By slot: the calls that are left, and the first failure.
    progress: HashMap<usize, (usize, Option<io::Error>)>,
}

fn open(path: &Path, config: &DeviceConfig) -> io::Result<(File, u32, u64)> {
    let (writes, is_file) = (
        config.access != Access::Read,
        matches!(config.location, Location::File(_)),
    );
    let exclusive = if config.access == Access::Exclusive && !is_file {
        libc::O_EXCL
    } else {
        0
    };
    let flags = exclusive | if config.direct { libc::O_DIRECT } else { 0 };
    let mut file = File::options()
        .read(true)
        .write(writes)
        .create(writes && is_file)
        .custom_flags(flags)
        .open(path)?;
    let locked = if config.access == Access::Exclusive {
        file.try_lock()
    } else {
        file.try_lock_shared()
    };
    if let Err(std::fs::TryLockError::WouldBlock) = locked {
        return Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "another client has it, and one of the two wants it alone",
        ));
    }
    let block_bytes = match file.metadata()?.file_type().is_block_device() {
        true => rustix::fs::ioctl_blksszget(&file)?,
        false if config.direct => DIRECT_FILE_BLOCK_BYTES,
        false => 1,
    };
    let bytes = file.seek(SeekFrom::End(0))?;
    Ok((file, block_bytes, bytes))
}

impl Local {
    pub fn open(
        path: &Path,
        config: &DeviceConfig,
        options: &Options,
    ) -> Result<(Box<dyn Backend>, DeviceInfo), Error> {
        let (file, block_bytes, bytes) =
            open(path, config).map_err(Error::system(format!("open {}", path.display())))?;
        let is_fixed = file.metadata().is_ok_and(|found| found.file_type().is_block_device());
        let this = Self {
            engine: Engine::new(file, options.fast_paths).map_err(Error::system("start threads"))?,
            block_bytes: block_bytes.into(),
            end: if is_fixed { bytes } else { i64::MAX.cast_unsigned() },
            waiting: VecDeque::new(),
            in_flight: vec![None; DEPTH as usize],
            free_ids: (0..DEPTH as usize).collect(),
            progress: HashMap::new(),
        };
        Ok((
            Box::new(this),
            DeviceInfo {
                name: path.display().to_string(),
                block_bytes,
                bytes,
                is_stock: false,
            },
        ))
    }

    fn calls(&self, request: &Request) -> Option<Vec<Call>> {
        let kind = match request.operation {
            Operation::Read => Kind::Read,
            Operation::Write => Kind::Write,
            Operation::Flush => {
                return Some(vec![Call {
                    kind: Kind::Flush,
                    address: 0,
                    bytes: 0,
                    offset: 0,
                }]);
            }
            Operation::Unmap { offset, bytes } => {
                return Some(vec![self.checked(Call {
                    kind: Kind::Unmap,
                    address: 0,
                    bytes,
                    offset,
                })?]);
            }
        };
        let call = |crate::Segment { offset, buffer }: &_| Call {
            kind,
            address: buffer.start.expose_provenance(),
            bytes: buffer.len() as u64,
            offset: *offset,
        };
        request
            .segments
            .iter()
            .map(|segment| self.checked(call(segment)))
            .collect()
    }

    fn checked(&self, call: Call) -> Option<Call> {
        let is_inside = call.offset.checked_add(call.bytes)? <= self.end;
        (call.bytes > 0 && (call.bytes | call.offset).is_multiple_of(self.block_bytes) && is_inside).then_some(call)
    }

    /// What is left of a call that has moved `done` bytes.
    fn rest(&self, call: Call, done: u64) -> io::Result<Option<Call>> {
        let address = call.address + usize::try_from(done).expect("it is within a buffer");
        let rest = Call {
            address,
            bytes: call.bytes.saturating_sub(done),
            offset: call.offset + done,
            ..call
        };
        match call.kind {
            Kind::Flush | Kind::Unmap => Ok(None),
            _ if rest.bytes == 0 => Ok(None),
            Kind::Write if done == 0 => Err(io::ErrorKind::WriteZero.into()),
            // Past its end a file reads as zeros, as its holes do.
            Kind::Read if done == 0 || !done.is_multiple_of(self.block_bytes) => {
                let bytes = usize::try_from(rest.bytes).expect("it is within a buffer");
                // SAFETY: this is the end of a buffer that its request owns, and the kernel is done with it.
                unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, bytes) };
                Ok(None)
            }
            _ => Ok(Some(rest)),
        }
    }
}

impl Backend for Local {
    fn start(&mut self, requests: &mut Requests) {
        while let Some(&id) = self.free_ids.last() {
            if let Some((slot, call)) = self.waiting.pop_front() {
                self.in_flight[id] = Some((slot, call));
                self.free_ids.pop();
                // SAFETY: the request keeps its buffers until its last call has ended; `close` leaks them otherwise.
                unsafe { self.engine.push(id, call) };
                continue;
            }
            let Some((slot, request)) = requests.next_queued() else {
                break;
            };
            let Some(calls) = self.calls(request) else {
                requests.fail_next(Error::BadRange);
                continue;
            };
            self.progress.insert(slot, (calls.len(), None));
            self.waiting.extend(calls.into_iter().map(|call| (slot, call)));
            requests.start_next();
        }
        self.engine.submit();
    }

    fn reap(&mut self, requests: &mut Requests, _: Instant) {
        while let Some((id, outcome)) = self.engine.next_outcome() {
            let (slot, call) = self.in_flight[id].take().expect("a call ends once");
            self.free_ids.push(id);
            let failure = match outcome.and_then(|done| self.rest(call, done)) {
                Ok(Some(rest)) => {
                    self.waiting.push_front((slot, rest));
                    continue;
                }
                // An unmap is a hint.
                outcome => outcome
                    .err()
                    .filter(|error| call.kind != Kind::Unmap || error.kind() != io::ErrorKind::Unsupported),
            };
            let (left, first_failure) = self.progress.get_mut(&slot).expect("the request is running");
            (*left, *first_failure) = (*left - 1, first_failure.take().or(failure));
            if let Some((_, failure)) = (*left == 0).then(|| self.progress.remove(&slot)).flatten() {
                requests.finish(
                    slot,
                    failure.map_or(Ok(()), Err).map_err(Error::system("do I/O on the file")),
                );
            }
        }
    }

    fn sleep(&mut self, requests: &Requests, wake: Option<BorrowedFd<'_>>, limit: Duration) {
        let can_start = !self.free_ids.is_empty() && (!self.waiting.is_empty() || requests.next_queued().is_some());
        if !can_start && self.engine.submit() {
            wait_readable([Some(self.engine.readiness()), wake], limit);
        }
    }

    fn close(&mut self, requests: &mut Requests) {
        let started = Instant::now();
        while self.free_ids.len() < self.in_flight.len() {
            let Some(left) = CLOSE_TIMEOUT.checked_sub(started.elapsed()) else {
                return requests.leak();
            };
            self.engine.submit();
            wait_readable([Some(self.engine.readiness()), None], left);
            self.reap(requests, started);
        }
    }
}
