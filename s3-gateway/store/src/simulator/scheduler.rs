//! Runs tasks and finishes I/O in an order that the thread's seeded generator picks.
//!
//! Invariants:
//! - Nothing here depends on real time, so a seed replays exactly.
//! - The clock never gives the same time twice.
//! - Each I/O meets exactly one [`Fate`].

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

/// A waker that only notes that it has been called.
struct WakeFlag(AtomicBool);

impl WakeFlag {
    fn raised() -> Arc<Self> {
        Arc::new(Self(AtomicBool::new(true)))
    }

    fn is_raised(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn lower(&self) {
        self.0.store(false, Relaxed);
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// How an I/O ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Completed,
    /// The process has ended, and nobody hears of the result.
    Abandoned,
}

struct Task {
    flag: Arc<WakeFlag>,
    future: LocalBoxFuture<'static, ()>,
}

/// An I/O's place in the queue. The order of the fields is the order of the queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Appointment {
    due: u64,
    submitted: u64,
}

type FinishIo = Box<dyn FnOnce(Fate)>;

thread_local! {
    static TASKS: RefCell<Vec<Task>> = RefCell::default();
    static IN_FLIGHT: RefCell<BTreeMap<Appointment, FinishIo>> = RefCell::default();
    static CLOCK: Cell<u64> = const { Cell::new(0) };
}

pub fn one_in(chances: u32) -> bool {
    fastrand::u32(..chances) == 0
}

pub fn one_of<T: Clone>(choices: &[T]) -> T {
    choices[fastrand::usize(..choices.len())].clone()
}

/// Returns the simulated time, and advances it.
pub fn tick() -> u64 {
    CLOCK.replace(CLOCK.get() + 1)
}

/// Spawns a task, and returns a cell that gets the task's result.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Rc<RefCell<Option<T>>> {
    let result = Rc::new(RefCell::new(None));
    let slot = result.clone();
    let future = async move {
        let value = future.await;
        slot.replace(Some(value));
    };
    let task = Task {
        flag: WakeFlag::raised(),
        future: future.boxed_local(),
    };
    TASKS.with_borrow_mut(|tasks| tasks.push(task));
    result
}

/// Spawns a task, and returns a future that ends when the task does.
pub fn start<F: Future<Output = ()> + 'static>(future: F) -> impl Future<Output = ()> + use<F> {
    let (running, ended) = oneshot::channel::<()>();
    spawn(async move {
        future.await;
        drop(running);
    });
    async move {
        // Nothing is sent: the sender's end is the news.
        let _ = ended.await;
    }
}

/// Calls `finish` after a random delay, or now and then at once, as a device may.
pub fn submit(finish: impl FnOnce(Fate) + 'static) {
    if one_in(16) {
        finish(Fate::Completed);
        return;
    }
    let now = tick();
    let delay_max = if one_in(8) { 300 } else { 12 };
    let appointment = Appointment {
        due: now + fastrand::u64(..delay_max),
        submitted: now,
    };
    IN_FLIGHT.with_borrow_mut(|queue| queue.insert(appointment, Box::new(finish)));
}

/// Polls one task or finishes one I/O. Returns false if there was neither.
pub fn step() -> bool {
    let now = tick();
    let woken_task = pick_woken_task();
    // With no task to run, time jumps to the next I/O.
    let horizon = if woken_task.is_some() { now } else { u64::MAX };
    if finish_io_due_by(horizon) {
        return true;
    }
    let Some(index) = woken_task else {
        return false;
    };
    poll_task(index);
    true
}

fn pick_woken_task() -> Option<usize> {
    TASKS.with_borrow(|tasks| {
        let woken: Vec<usize> = (0..tasks.len())
            .filter(|&index| tasks[index].flag.is_raised())
            .collect();
        fastrand::choice(woken)
    })
}

/// Finishes the next I/O if that is due by `horizon`, and returns whether it did.
fn finish_io_due_by(horizon: u64) -> bool {
    let next = IN_FLIGHT.with_borrow_mut(|queue| match queue.first_entry() {
        Some(next) if next.key().due <= horizon => Some(next.remove_entry()),
        _ => None,
    });
    let Some((appointment, finish)) = next else {
        return false;
    };
    CLOCK.set(CLOCK.get().max(appointment.due));
    finish(Fate::Completed);
    true
}

fn poll_task(index: usize) {
    // The task is out of the list while it runs, since it may spawn others.
    let mut task = TASKS.with_borrow_mut(|tasks| tasks.swap_remove(index));
    task.flag.lower();
    let waker = Waker::from(task.flag.clone());
    if task.future.poll_unpin(&mut Context::from_waker(&waker)).is_pending() {
        TASKS.with_borrow_mut(|tasks| tasks.push(task));
    }
}

pub fn run_until_idle() {
    while step() {}
}

/// Runs a future to its end, and the spawned tasks meanwhile.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    let flag = WakeFlag::raised();
    let waker = Waker::from(flag.clone());
    loop {
        if flag.is_raised() {
            flag.lower();
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return value;
            }
        }
        let has_stepped = step();
        assert!(has_stepped || flag.is_raised(), "deadlock");
    }
}

pub fn io_in_flight() -> usize {
    IN_FLIGHT.with_borrow(BTreeMap::len)
}

/// The time at which the oldest I/O in flight was submitted, or now if there is none.
pub fn oldest_io_time() -> u64 {
    let oldest = IN_FLIGHT.with_borrow(|queue| queue.keys().map(|appointment| appointment.submitted).min());
    oldest.unwrap_or_else(tick)
}

/// Abandons all I/O, and drops all tasks.
pub fn kill_process() {
    for finish in IN_FLIGHT.take().into_values() {
        finish(Fate::Abandoned);
    }
    drop(TASKS.take());
}

/// Starts afresh, so that what follows depends on the seed alone.
pub fn reset(seed: u64) {
    kill_process();
    CLOCK.set(0);
    fastrand::seed(seed);
}
