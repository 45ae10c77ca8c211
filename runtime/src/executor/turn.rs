//! One turn of an executor: pollers, then sockets and timers, then messages, then a round of tasks.
//!
//! Invariants:
//! - Pollers run on every turn. While they find work, tasks run on every other turn.
//! - The thread sleeps only while no task is ready and no message waits, and never for longer than `SLEEP_MAX`.
//! - Sockets are asked about once for each pass over the ready tasks, so work that has begun goes before new work.
//! - Turns do not nest.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::courtesy::{Courtesy, yield_core};
use super::inbox::Message;
use super::local::Local;
use super::task::spawn;

/// Asking about sockets is a system call, which busy pollers should not pay on every turn.
const SOCKET_INTERVAL: Duration = Duration::from_micros(20);
/// Sockets are asked about after this long even in the middle of a pass, so that many long tasks cannot starve them.
const SOCKET_INTERVAL_MAX: Duration = Duration::from_micros(500);
/// Waking up costs tens of microseconds, so the thread keeps polling for this long after its last work.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(2);
/// The host has timers and messages of its own, which cannot end a sleep.
const SLEEP_MAX: Duration = Duration::from_millis(2);

/// Serves [`spawn`], timers and sockets on the thread that made it, until it is dropped.
pub struct Executor {
    local: Rc<Local>,
    last_work: Cell<Instant>,
    last_socket_check: Cell<Instant>,
    /// When the last turn began or woke up, if it found work. The next turn adds the time since to the busy time.
    busy_since: Cell<Option<Instant>>,
    last_turn_ran_tasks: Cell<bool>,
    courtesy: Courtesy,
}

impl Executor {
    /// Makes the calling thread's executor. The thread must not have one yet.
    pub fn new() -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            local: Local::install()?,
            last_work: Cell::new(now),
            last_socket_check: Cell::new(now),
            busy_since: Cell::new(None),
            last_turn_ran_tasks: Cell::new(false),
            courtesy: Courtesy::new(now),
        })
    }

    /// Does what is ready, and returns whether anything was. With `may_sleep`, an idle thread sleeps for a moment.
    pub fn turn(&self, may_sleep: bool) -> bool {
        let mut now = Instant::now();
        let was_busy_since = self.busy_since.take();
        if let Some(since) = was_busy_since {
            self.local.busy_time.update(|busy_time| busy_time + (now - since));
        }

        let pollers_worked = self.local.pollers.poll_all(now);

        // With no ring to watch, and nothing to do for the host either, the system call holds nobody up.
        let is_unoccupied = may_sleep && was_busy_since.is_none() && self.local.pollers.is_empty();
        if is_unoccupied || self.are_sockets_due(now) {
            let is_idle = !pollers_worked && now - self.last_work.get() >= SPIN_BEFORE_SLEEP;
            if may_sleep && is_idle && self.local.tasks.is_empty() {
                self.sleep();
            } else {
                self.local.epoll.wait(Duration::ZERO);
            }
            if is_idle {
                now = Instant::now();
            }
            self.local.timers.fire(now);
            self.last_socket_check.set(now);
            self.local.tasks.begin_pass();
        }

        let had_messages = self.read_inbox();

        // What a poller has started often completes by the next turn, and is not to wait behind tasks a second time.
        let defers_tasks = pollers_worked && self.last_turn_ran_tasks.get();
        let ran_tasks = !defers_tasks && self.local.tasks.run_round();
        self.last_turn_ran_tasks.set(ran_tasks);

        let worked = pollers_worked || had_messages || ran_tasks;
        if worked {
            self.last_work.set(now);
            self.busy_since.set(Some(now));
        } else if may_sleep {
            self.courtesy.offer(now, self.last_work.get(), yield_core);
        }
        worked
    }

    /// Takes turns until a future has finished. This is for threads that have no other host.
    pub fn block_on<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        let task = spawn(future);
        while !task.is_finished() {
            self.turn(true);
        }
        task.now_or_never().expect("the task has finished")
    }

    fn are_sockets_due(&self, now: Instant) -> bool {
        let interval = if self.local.tasks.has_pass_ended() {
            SOCKET_INTERVAL
        } else {
            SOCKET_INTERVAL_MAX
        };
        now - self.last_socket_check.get() >= interval
    }

    /// Waits for a socket, for a message, or for `SLEEP_MAX` to pass.
    fn sleep(&self) {
        let inbox_is_empty = self.local.inbox.begin_sleep();
        let limit = if inbox_is_empty { SLEEP_MAX } else { Duration::ZERO };
        self.local.epoll.wait(limit);
        self.local.inbox.end_sleep();
    }

    /// Handles the messages that are waiting, but none that arrive meanwhile. Returns whether there were any.
    fn read_inbox(&self) -> bool {
        let count = self.local.inbox.count();
        for _ in 0..count {
            match self.local.inbox.receive() {
                Some(Message::Wake(task, priority)) => self.local.tasks.push(ManuallyDrop::into_inner(task), priority),
                Some(Message::Call(call)) => call(),
                None => break,
            }
        }
        count > 0
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.local.tasks.clear();
        Local::uninstall();
    }
}
