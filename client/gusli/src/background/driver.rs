//! The thread of a background device.
//!
//! Invariants:
//! - On the device, a request's tag is its key in `outstanding`, since callers' tags need not be unique.
//! - A request stays in `outstanding`, and keeps its room, until the device has given it back.
//! - Each callback runs once, and with no lock held.

use std::sync::Arc;

use slab::Slab;

use super::inbox::{Callback, Command, Inbox};
use crate::device::Device;
use crate::request::{Completion, Request};
use crate::throttle::Cost;

/// What the driver keeps of a request while the device has it.
struct Outstanding {
    callers_tag: u64,
    cost: Cost,
    /// `None` once the request has completed without its buffers.
    callback: Option<Callback>,
}

pub struct Driver {
    device: Device,
    inbox: Arc<Inbox>,
    outstanding: Slab<Outstanding>,
    is_stopping: bool,
}

fn key_of(tag_on_device: u64) -> usize {
    tag_on_device.try_into().expect("the tag was made of a key")
}

impl Driver {
    pub fn new(device: Device, inbox: Arc<Inbox>) -> Self {
        Self {
            device,
            inbox,
            outstanding: Slab::new(),
            is_stopping: false,
        }
    }

    /// Drives the device until told to stop.
    pub fn run(mut self, mut on_reclaimed: impl FnMut(Request)) {
        while !self.is_stopping {
            let inbox = &self.inbox;
            self.device.drive(None, Some(inbox.wakeup()), |requests| {
                inbox.has_commands() || requests.has_news()
            });
            for command in self.inbox.take_commands() {
                self.obey(command);
            }
            while let Some(completion) = self.device.requests.completed.pop_front() {
                self.complete(completion);
            }
            while let Some(request) = self.device.requests.reclaimed.pop_front() {
                on_reclaimed(self.release(request));
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(request, callback) => self.submit(request, callback),
            Command::Cancel(tag) => {
                let is_meant = |tag_on_device| self.outstanding[key_of(tag_on_device)].callers_tag == tag;
                self.device.requests.cancel(is_meant);
            }
            Command::Stop => {
                self.device.requests.cancel(|_| true);
                self.is_stopping = true;
            }
        }
    }

    fn submit(&mut self, request: Request, callback: Callback) {
        let key = self.outstanding.insert(Outstanding {
            callers_tag: request.tag,
            cost: Cost::of(&request),
            callback: Some(callback),
        });
        if let Err(rejected) = self.device.enqueue(request.with_tag(key as u64)) {
            self.complete(rejected.into_completion());
        }
    }

    /// Runs the callback of a request that has completed on the device.
    fn complete(&mut self, completion: Completion) {
        let outstanding = &mut self.outstanding[key_of(completion.tag)];
        let tag = outstanding.callers_tag;
        let callback = outstanding.callback.take().expect("a request completes once");
        // The room goes back first, so that the callback can submit into it.
        let request = completion.request.map(|request| self.release(request));
        callback(Completion {
            tag,
            result: completion.result,
            request,
        });
    }

    /// Frees the room of a request that the device has given back, and restores the caller's tag.
    fn release(&mut self, request: Request) -> Request {
        let outstanding = self.outstanding.remove(key_of(request.tag));
        debug_assert!(outstanding.callback.is_none());
        self.inbox.give_room_back(outstanding.cost);
        request.with_tag(outstanding.callers_tag)
    }
}
