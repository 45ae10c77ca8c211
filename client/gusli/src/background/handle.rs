//! The callers' side of a background device.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::driver::Driver;
use super::inbox::{Command, Inbox};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::request::{Completion, Rejected, Request};
use crate::throttle::{Cost, Throttle};
use crate::wakeup::Wakeup;

/// A device with a thread of its own, which runs a callback for each completion. Many threads may use it at once.
///
/// Dropping it cancels what is outstanding, and returns when the last callback has.
pub struct Background {
    inbox: Arc<Inbox>,
    info: DeviceInfo,
    waits_for_room: bool,
    /// `None` only while this is being dropped.
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// Moves a device that has nothing outstanding to a new thread.
    /// `on_reclaimed` gets each request whose completion came without it, when the device is done with that request.
    pub fn new(mut device: Device, on_reclaimed: impl FnMut(Request) + Send + 'static) -> Result<Self, Error> {
        if device.requests.has_outstanding() || device.requests.has_news() {
            return Err(Error::Unsupported(
                "a device cannot move to the background with requests outstanding",
            ));
        }
        let info = device.info().clone();
        let waits_for_room = device.options.waits_for_room;
        let wakeup = Wakeup::new().map_err(Error::system("make an eventfd"))?;
        // The device's limits move to the submitters, so that the thread never waits for room.
        let throttle = std::mem::replace(&mut device.requests.throttle, Throttle::widest());
        let inbox = Arc::new(Inbox::new(throttle, wakeup));
        let driver = Driver::new(device, inbox.clone());
        let thread = std::thread::Builder::new()
            .name("gusli-client".into())
            .spawn(|| driver.run(on_reclaimed))
            .map_err(Error::system("start a thread"))?;
        Ok(Self {
            inbox,
            info,
            waits_for_room,
            thread: Some(thread),
        })
    }

    /// The device's name and shape.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Allocates memory, as [`Device::allocate`] does.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::allocate(bytes, self.info.backing())
    }

    /// Whether the caller is one of this device's callbacks, which must not wait for the device.
    fn is_in_callback(&self) -> bool {
        let current = std::thread::current().id();
        self.thread
            .as_ref()
            .is_some_and(|thread| thread.thread().id() == current)
    }

    /// Takes room for a request. The time spent waiting for room comes off the request's time-out.
    fn take_room(&self, request: &mut Request) -> Result<(), Error> {
        let cost = Cost::of(request);
        if self.inbox.try_take_room(cost) {
            return Ok(());
        }
        if !self.waits_for_room || self.is_in_callback() {
            return Err(Error::Throttled);
        }
        let started = Instant::now();
        let patience = request.timeout.unwrap_or(Duration::MAX);
        if !self.inbox.take_room_within(cost, patience) {
            return Err(Error::TimedOut);
        }
        if let Some(timeout) = &mut request.timeout {
            *timeout = timeout.saturating_sub(started.elapsed());
        }
        Ok(())
    }

    /// Starts a request. The callback runs once, on the device's thread. It may submit, but then cannot wait for room.
    pub fn submit(
        &self,
        mut request: Request,
        callback: impl FnOnce(Completion) + Send + 'static,
    ) -> Result<(), Rejected> {
        if let Err(error) = self.take_room(&mut request) {
            return Err(Rejected::new(request, error));
        }
        self.inbox.send(Command::Submit(request, Box::new(callback)));
        Ok(())
    }

    /// Submits a request and waits for it.
    pub fn run(&self, request: Request) -> Completion {
        if self.is_in_callback() {
            return Completion::of(request, Err(Error::Unsupported("a callback cannot wait")));
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        let hand_over = move |completion| {
            // The receiver is waiting below.
            let _ = sender.send(completion);
        };
        match self.submit(request, hand_over) {
            Ok(()) => receiver.recv().expect("every request completes"),
            Err(rejected) => rejected.into_completion(),
        }
    }

    /// Cancels every outstanding request that has this tag, as [`Device::cancel`] does.
    pub fn cancel(&self, tag: u64) {
        self.inbox.send(Command::Cancel(tag));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.inbox.send(Command::Stop);
        if !self.is_in_callback()
            && let Some(thread) = self.thread.take()
        {
            // A callback's panic has been reported where it happened.
            let _ = thread.join();
        }
    }
}
