//! What the callers of a background device share with its thread.
//!
//! Invariants:
//! - The flag and the wakeup are set exactly while commands wait. Both change only under the lock of the commands.
//! - A submission is in the inbox only after it has taken its room, so the throttle bounds the waiting submissions.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::request::{Completion, Request};
use crate::throttle::{Cost, Throttle};
use crate::wakeup::Wakeup;

pub type Callback = Box<dyn FnOnce(Completion) + Send>;

pub enum Command {
    Submit(Request, Callback),
    /// Cancels the requests with this tag.
    Cancel(u64),
    Stop,
}

pub struct Inbox {
    commands: Mutex<Vec<Command>>,
    /// Tells a thread that spins.
    has_commands: AtomicBool,
    /// Tells a thread that sleeps.
    wakeup: Wakeup,
    throttle: Mutex<Throttle>,
    room_freed: Condvar,
}

impl Inbox {
    pub fn new(throttle: Throttle, wakeup: Wakeup) -> Self {
        Self {
            commands: Mutex::default(),
            has_commands: AtomicBool::new(false),
            wakeup,
            throttle: Mutex::new(throttle),
            room_freed: Condvar::new(),
        }
    }

    pub fn send(&self, command: Command) {
        let mut commands = self.commands.lock().unwrap();
        commands.push(command);
        let had_commands = self.has_commands.swap(true, SeqCst);
        if !had_commands {
            self.wakeup.set();
        }
    }

    pub fn has_commands(&self) -> bool {
        self.has_commands.load(SeqCst)
    }

    /// A descriptor that is readable while commands wait.
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Takes the commands that wait, oldest first.
    pub fn take_commands(&self) -> Vec<Command> {
        if !self.has_commands() {
            return Vec::new();
        }
        let mut commands = self.commands.lock().unwrap();
        debug_assert!(!commands.is_empty());
        self.wakeup.clear();
        self.has_commands.store(false, SeqCst);
        std::mem::take(&mut *commands)
    }

    /// Takes room for a request if there is any, and returns whether there was.
    pub fn try_take_room(&self, cost: Cost) -> bool {
        self.throttle.lock().unwrap().try_take(cost)
    }

    /// Waits for room for a request, takes it, and returns false if the time-out has passed first.
    pub fn take_room_within(&self, cost: Cost, timeout: Duration) -> bool {
        let throttle = self.throttle.lock().unwrap();
        let has_no_room = |throttle: &mut Throttle| !throttle.try_take(cost);
        let waited = self.room_freed.wait_timeout_while(throttle, timeout, has_no_room);
        let (_throttle, wait) = waited.unwrap();
        !wait.timed_out()
    }

    pub fn give_room_back(&self, cost: Cost) {
        self.throttle.lock().unwrap().give_back(cost);
        self.room_freed.notify_all();
    }
}
