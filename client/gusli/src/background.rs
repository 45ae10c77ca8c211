//! A device that a thread of its own drives, for callbacks and for use by many threads.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use crate::throttle::{Cost, Throttle};
use crate::{Buffer, Completion, Device, DeviceInfo, Error, Options, Rejected, Request};

type Callback = Box<dyn FnOnce(Completion) + Send>;

enum Command {
    Submit(Request, Callback),
    Cancel(u64),
    Stop,
}

struct Shared {
    /// As long as the throttle allows.
    commands: Mutex<Vec<Command>>,
    has_commands: AtomicBool,
    wake: OwnedFd,
    throttle: Mutex<Throttle>,
    room: Condvar,
}

/// Dropping it cancels what is outstanding, and returns when the last callback has.
pub struct Background {
    shared: Arc<Shared>,
    info: DeviceInfo,
    waits_for_room: bool,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// `on_reclaimed` gets each request whose completion came without it, when the device is done with it.
    /// The device has nothing outstanding.
    pub fn new(mut device: Device, on_reclaimed: impl FnMut(Request) + Send + 'static) -> Result<Self, Error> {
        if device.requests.throttle.requests > 0
            || device.requests.is_expecting()
            || !device.requests.reclaimed.is_empty()
        {
            return Err(Error::Unsupported(
                "a device cannot move to the background with requests outstanding",
            ));
        }
        let wake =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(Error::system("make an eventfd"))?;
        // Submitters are throttled here, so that the thread never waits for room.
        let mut unlimited = Options::default();
        (unlimited.requests_max, unlimited.bytes_max, unlimited.ranges_max) = (usize::MAX, u64::MAX, usize::MAX);
        let throttle = std::mem::replace(&mut device.requests.throttle, Throttle::new(&unlimited)).into();
        let (commands, has_commands, room) = Default::default();
        let shared = Arc::new(Shared {
            commands,
            has_commands,
            wake,
            throttle,
            room,
        });
        let (info, waits_for_room) = (device.info().clone(), device.options.waits_for_room);
        let driver = Driver {
            device,
            shared: shared.clone(),
            outstanding: HashMap::new(),
            next_id: 0,
        };
        let thread = std::thread::Builder::new()
            .name("gusli-client".into())
            .spawn(|| driver.run(on_reclaimed));
        Ok(Self {
            shared,
            info,
            waits_for_room,
            thread: Some(thread.map_err(Error::system("start a thread"))?),
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// As [`Device::allocate`].
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::allocate(bytes, self.info.is_stock)
    }

    fn is_own_thread(&self) -> bool {
        self.thread
            .as_ref()
            .is_some_and(|thread| thread.thread().id() == std::thread::current().id())
    }

    fn send(&self, command: Command) {
        // The flag and the counter change only under this lock, so that they agree.
        let mut commands = self.shared.commands.lock().unwrap();
        commands.push(command);
        if !self.shared.has_commands.swap(true, SeqCst) {
            // It fails only when the counter is full, which wakes the thread too.
            let _ = rustix::io::write(&self.shared.wake, &1u64.to_ne_bytes());
        }
    }

    fn take_room(&self, request: &mut Request) -> Result<(), Error> {
        let (cost, started, mut throttle) = (Cost::of(request), Instant::now(), self.shared.throttle.lock().unwrap());
        while !throttle.try_take(cost) {
            let left = request.timeout.map_or(Duration::from_secs(60), |timeout| {
                timeout.saturating_sub(started.elapsed())
            });
            if !self.waits_for_room || self.is_own_thread() {
                return Err(Error::Throttled);
            } else if left.is_zero() {
                return Err(Error::TimedOut);
            }
            throttle = self.shared.room.wait_timeout(throttle, left).unwrap().0;
        }
        request.timeout = request.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        Ok(())
    }

    /// The callback runs once, on the device's thread. It may submit, but then cannot wait for room.
    pub fn submit(
        &self,
        mut request: Request,
        callback: impl FnOnce(Completion) + Send + 'static,
    ) -> Result<(), Rejected> {
        match self.take_room(&mut request) {
            Ok(()) => self.send(Command::Submit(request, Box::new(callback))),
            Err(error) => {
                return Err(Rejected {
                    error,
                    request: Box::new(request),
                });
            }
        }
        Ok(())
    }

    /// Submits a request and waits for it.
    pub fn run(&self, request: Request) -> Completion {
        let ((sender, receiver), tag) = (mpsc::sync_channel(1), request.tag);
        if self.is_own_thread() {
            return Completion {
                tag,
                result: Err(Error::Unsupported("a callback cannot wait")),
                request: Some(request),
            };
        }
        match self.submit(request, move |completion| drop(sender.send(completion))) {
            Ok(()) => receiver.recv().expect("every request completes"),
            Err(Rejected { error, request }) => Completion {
                tag,
                result: Err(error),
                request: Some(*request),
            },
        }
    }

    /// As [`Device::cancel`].
    pub fn cancel(&self, tag: u64) {
        self.send(Command::Cancel(tag));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.send(Command::Stop);
        if !self.is_own_thread() {
            // A callback's panic has been reported where it happened.
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

struct Outstanding {
    tag: u64,
    cost: Cost,
    callback: Option<Callback>,
}

/// On the device a request's tag is an id of the driver's, since callers' tags need not be unique.
struct Driver {
    device: Device,
    shared: Arc<Shared>,
    outstanding: HashMap<u64, Outstanding>,
    next_id: u64,
}

impl Driver {
    fn run(mut self, mut on_reclaimed: impl FnMut(Request)) {
        let (shared, mut is_stopping) = (self.shared.clone(), false);
        while !is_stopping {
            self.device.drive(None, Some(shared.wake.as_fd()), |requests| {
                shared.has_commands.load(SeqCst) || !requests.completed.is_empty() || !requests.reclaimed.is_empty()
            });
            if shared.has_commands.load(SeqCst) {
                let mut queue = shared.commands.lock().unwrap();
                let _ = rustix::io::read(&shared.wake, &mut [0; 8]);
                shared.has_commands.store(false, SeqCst);
                let commands = std::mem::take(&mut *queue);
                drop(queue);
                commands
                    .into_iter()
                    .for_each(|command| is_stopping |= self.obey(command));
            }
            while let Some(completion) = self.device.requests.completed.pop_front() {
                self.complete(completion);
            }
            while let Some(request) = self.device.requests.reclaimed.pop_front() {
                on_reclaimed(self.release(request));
            }
        }
    }

    /// Returns whether to stop.
    fn obey(&mut self, command: Command) -> bool {
        let is_stop = matches!(command, Command::Stop);
        match command {
            Command::Submit(request, callback) => {
                self.next_id += 1;
                self.outstanding.insert(
                    self.next_id,
                    Outstanding {
                        tag: request.tag,
                        cost: Cost::of(&request),
                        callback: Some(callback),
                    },
                );
                if let Err(Rejected { error, request }) = self.device.enqueue(request.with_tag(self.next_id)) {
                    self.complete(Completion {
                        tag: self.next_id,
                        result: Err(error),
                        request: Some(*request),
                    });
                }
            }
            Command::Cancel(tag) => drop(self.device.requests.cancel(|id| self.outstanding[&id].tag == tag)),
            Command::Stop => drop(self.device.requests.cancel(|_| true)),
        }
        is_stop
    }

    fn complete(
        &mut self,
        Completion {
            tag: id,
            result,
            request,
        }: Completion,
    ) {
        let outstanding = self
            .outstanding
            .get_mut(&id)
            .expect("it stays until its request is back");
        let (tag, callback) = (outstanding.tag, outstanding.callback.take().expect("it completes once"));
        callback(Completion {
            tag,
            result,
            request: request.map(|request| self.release(request)),
        });
    }

    fn release(&mut self, request: Request) -> Request {
        let Outstanding { tag, cost, .. } = self.outstanding.remove(&request.tag).expect("it comes back once");
        self.shared.throttle.lock().unwrap().give_back(cost);
        self.shared.room.notify_all();
        request.with_tag(tag)
    }
}
