//! The tasks that are ready to run, and the order in which a turn runs them.
//!
//! Invariants:
//! - Tasks of one priority run in the order in which they became ready.
//! - A task that becomes ready during a round waits for the next round, so that yielding really yields.
//! - Neither priority waits for two rounds in a row while it has a ready task.
//! - No queue is borrowed while a task runs or is dropped, since either can wake other tasks.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use async_task::Runnable;

/// Tasks share a thread with block I/O, which waits no longer than this, plus one task's slice.
pub const TASK_BUDGET: Duration = Duration::from_micros(100);

/// Which queue a task joins whenever it is woken.
#[derive(Clone, Copy)]
pub enum Priority {
    Ahead,
    Ordinary,
}

/// A task is queued at most once, so each queue is bounded by the number of tasks.
type Queue = RefCell<VecDeque<Runnable>>;

pub struct RunQueue {
    ahead: Queue,
    ordinary: Queue,
    /// The tasks that run ahead used up the last round, so the next round begins with the ordinary ones.
    ordinary_goes_first: Cell<bool>,
    /// When the current round has used up its budget.
    deadline: Cell<Instant>,
    /// How many of the ordinary tasks that were ready at the last `begin_pass` have not run yet.
    left_in_pass: Cell<usize>,
}

impl RunQueue {
    pub fn new() -> Self {
        Self {
            ahead: Queue::default(),
            ordinary: Queue::default(),
            ordinary_goes_first: Cell::new(false),
            deadline: Cell::new(Instant::now()),
            left_in_pass: Cell::new(0),
        }
    }

    #[inline]
    fn queue(&self, priority: Priority) -> &Queue {
        match priority {
            Priority::Ahead => &self.ahead,
            Priority::Ordinary => &self.ordinary,
        }
    }

    #[inline]
    pub fn push(&self, task: Runnable, priority: Priority) {
        self.queue(priority).borrow_mut().push_back(task);
    }

    pub fn is_empty(&self) -> bool {
        self.ahead.borrow().is_empty() && self.ordinary.borrow().is_empty()
    }

    /// Begins a pass, which ends when each ordinary task that is ready now has run.
    pub fn begin_pass(&self) {
        self.left_in_pass.set(self.ordinary.borrow().len());
    }

    pub fn has_pass_ended(&self) -> bool {
        self.left_in_pass.get() == 0
    }

    /// Whether the current round has used up its budget.
    pub fn is_over_budget(&self) -> bool {
        Instant::now() >= self.deadline.get()
    }

    /// Runs ready tasks, each at most once, until the budget is used up. Returns whether any task ran.
    pub fn run_round(&self) -> bool {
        let ahead_count = self.ahead.borrow().len();
        let ordinary_count = self.ordinary.borrow().len();
        if ahead_count == 0 && ordinary_count == 0 {
            return false;
        }
        self.deadline.set(Instant::now() + TASK_BUDGET);

        if self.ordinary_goes_first.take() {
            let has_time_left = self.run_from(Priority::Ordinary, ordinary_count);
            if has_time_left {
                self.run_from(Priority::Ahead, ahead_count);
            }
        } else {
            let has_time_left = self.run_from(Priority::Ahead, ahead_count);
            if has_time_left {
                self.run_from(Priority::Ordinary, ordinary_count);
            } else {
                self.ordinary_goes_first.set(true);
            }
        }
        true
    }

    /// Runs up to `count` tasks from the front of a queue. Returns whether some of the budget is left.
    fn run_from(&self, priority: Priority, count: usize) -> bool {
        for _ in 0..count {
            let task = self.queue(priority).borrow_mut().pop_front();
            if matches!(priority, Priority::Ordinary) {
                self.left_in_pass.update(|left| left.saturating_sub(1));
            }
            task.expect("only a round takes tasks, and rounds do not nest").run();
            if self.is_over_budget() {
                return false;
            }
        }
        true
    }

    /// Cancels every ready task, and those that the cancelling wakes.
    pub fn clear(&self) {
        while !self.is_empty() {
            drop(self.ahead.take());
            drop(self.ordinary.take());
        }
    }
}
