//! What other threads send to an executor. It is the only part of an executor that threads share.
//!
//! Invariants:
//! - An executor never falls asleep on a message: either it sees the message first, or the sender rings its alarm.
//! - A task in a message is never dropped by the inbox.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use async_task::Runnable;
use crossbeam_queue::SegQueue;

use super::run_queue::Priority;

pub enum Message {
    /// A task that another thread has woken. Only its own thread may drop it, and that thread may have ended.
    Wake(ManuallyDrop<Runnable>, Priority),
    Call(Box<dyn FnOnce() + Send>),
}

pub struct Inbox {
    /// Bounded by the senders: a task is woken once at a time, and each call belongs to work that has its own limit.
    messages: SegQueue<Message>,
    is_asleep: AtomicBool,
    /// Ends the executor's wait for sockets.
    alarm: mio::Waker,
}

impl Inbox {
    pub fn new(alarm: mio::Waker) -> Self {
        Self {
            messages: SegQueue::new(),
            is_asleep: AtomicBool::new(false),
            alarm,
        }
    }

    pub fn send(&self, message: Message) {
        self.messages.push(message);
        // Pairs with the fence in `begin_sleep`: either the sleeper sees the message, or we see the sleeper.
        fence(Ordering::SeqCst);
        if self.is_asleep.swap(false, Ordering::SeqCst) {
            // A lost alarm only delays the message until the sleep ends by itself.
            let _ = self.alarm.wake();
        }
    }

    pub fn count(&self) -> usize {
        self.messages.len()
    }

    pub fn receive(&self) -> Option<Message> {
        self.messages.pop()
    }

    /// Asks senders to ring the alarm. Returns false if a message has come already, so that the executor must not sleep.
    pub fn begin_sleep(&self) -> bool {
        self.is_asleep.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.messages.is_empty()
    }

    pub fn end_sleep(&self) {
        self.is_asleep.store(false, Ordering::SeqCst);
    }
}
