//! Runs tasks and finishes I/O in an order that the thread's seeded generator picks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub enum Fate {
    Completed,
    /// The process has ended, and nobody hears of the result.
    Abandoned,
}

type Task = (Arc<Woken>, LocalBoxFuture<'static, ()>);
type Io = Box<dyn FnOnce(Fate)>;

thread_local! {
    static TASKS: RefCell<Vec<Task>> = RefCell::default();
    /// By the time at which each is due, and then by when it was submitted.
    static IN_FLIGHT: RefCell<BTreeMap<(u64, u64), Io>> = RefCell::default();
    static CLOCK: Cell<u64> = const { Cell::new(0) };
}

pub fn one_in(chances: u32) -> bool {
    fastrand::u32(..chances) == 0
}

/// Never the same time twice.
pub fn tick() -> u64 {
    CLOCK.replace(CLOCK.get() + 1)
}

/// The cell gets the task's result.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Rc<RefCell<Option<T>>> {
    let result = Rc::new(RefCell::new(None));
    let slot = result.clone();
    let task = future.map(move |value| drop(slot.replace(Some(value)))).boxed_local();
    TASKS.with_borrow_mut(|tasks| tasks.push((Arc::new(Woken(true.into())), task)));
    result
}

/// Spawns a task, and returns a future that ends with it.
pub fn start<F: Future<Output = ()> + 'static>(future: F) -> impl Future<Output = ()> + use<F> {
    let (sender, ended) = futures_channel::oneshot::channel::<()>();
    spawn(future.map(|()| drop(sender)));
    ended.map(drop)
}

pub fn submit(io: impl FnOnce(Fate) + 'static) {
    if one_in(16) {
        return io(Fate::Completed);
    }
    let (now, delay) = (tick(), fastrand::u64(..if one_in(8) { 300 } else { 12 }));
    IN_FLIGHT.with_borrow_mut(|queue| queue.insert((now + delay, now), Box::new(io)));
}

/// Polls one task or finishes one I/O. Returns false if there was neither.
pub fn step() -> bool {
    let now = tick();
    let ready = TASKS.with_borrow(|tasks| {
        fastrand::choice(
            (0..tasks.len())
                .filter(|&index| tasks[index].0.0.load(Relaxed))
                .collect::<Vec<_>>(),
        )
    });
    let due = IN_FLIGHT.with_borrow_mut(|queue| {
        let next = queue
            .first_entry()
            .filter(|next| next.key().0 <= now || ready.is_none());
        next.map(|next| next.remove_entry())
    });
    if let Some(((time, _), io)) = due {
        CLOCK.set(CLOCK.get().max(time));
        io(Fate::Completed);
        return true;
    }
    let Some(index) = ready else { return false };
    let (woken, mut task) = TASKS.with_borrow_mut(|tasks| tasks.swap_remove(index));
    woken.0.store(false, Relaxed);
    if task
        .poll_unpin(&mut Context::from_waker(&Waker::from(woken.clone())))
        .is_pending()
    {
        TASKS.with_borrow_mut(|tasks| tasks.push((woken, task)));
    }
    true
}

pub fn run_until_idle() {
    while step() {}
}

/// Spawned tasks run meanwhile.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, woken) = (std::pin::pin!(future), Arc::new(Woken(true.into())));
    let waker = Waker::from(woken.clone());
    loop {
        if woken.0.swap(false, Relaxed)
            && let std::task::Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker))
        {
            return value;
        }
        assert!(step() || woken.0.load(Relaxed), "deadlock");
    }
}

pub fn io_in_flight() -> usize {
    IN_FLIGHT.with_borrow(BTreeMap::len)
}

pub fn kill_process() {
    IN_FLIGHT.take().into_values().for_each(|io| io(Fate::Abandoned));
    drop(TASKS.take());
}

pub fn reset(seed: u64) {
    kill_process();
    CLOCK.set(0);
    fastrand::seed(seed);
}
