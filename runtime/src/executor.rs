//! One executor per thread. Its host calls [`Executor::turn`] again and again; no turn takes long.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::Poll;
use std::time::{Duration, Instant};

use async_task::Runnable;
pub use async_task::Task;
use crossbeam_queue::SegQueue;
use futures_channel::oneshot;
use futures_util::FutureExt;

use crate::readiness::Sockets;
use crate::timer::Timers;

/// Tasks share a thread with block I/O, which waits no longer than this, plus one task's slice.
const TASK_BUDGET: Duration = Duration::from_micros(100);
/// Asking about sockets is a system call, which busy pollers should not pay on every turn.
const SOCKET_INTERVAL: Duration = Duration::from_micros(20);
/// Waking up costs tens of microseconds, so the thread keeps polling for this long after its last work.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(2);
/// The host has timers and messages of its own, which cannot end a sleep.
const SLEEP_MAX: Duration = Duration::from_millis(2);

/// Work that is looked for on every turn, such as a ring in shared memory.
pub trait Poller {
    /// Returns whether there was work.
    fn poll(&self, now: Instant) -> bool;
}

enum Message {
    /// Never dropped, because only its own thread may drop a task, and that thread may have ended.
    Wake(ManuallyDrop<Runnable>),
    Call(Box<dyn FnOnce() + Send>),
}

struct Inbox {
    messages: SegQueue<Message>,
    asleep: AtomicBool,
    alarm: mio::Waker,
}

impl Inbox {
    fn send(&self, message: Message) {
        self.messages.push(message);
        // Pairs with the fence in `wait`: either the sleeper sees the message, or we see the sleeper.
        fence(Ordering::SeqCst);
        if self.asleep.swap(false, Ordering::SeqCst) {
            // A lost wake costs at most `SLEEP_MAX`.
            let _ = self.alarm.wake();
        }
    }
}

pub(crate) struct Local {
    ready: RefCell<VecDeque<Runnable>>,
    inbox: Arc<Inbox>,
    pollers: RefCell<Vec<Rc<dyn Poller>>>,
    busy: Cell<Duration>,
    tasks_deadline: Cell<Instant>,
    pub timers: Timers,
    pub sockets: Sockets,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Local>>> = const { RefCell::new(None) };
}

impl Local {
    /// Whether the tasks have used up this turn, and there is block I/O that may be waiting for the next.
    pub fn holds_up_pollers(&self) -> bool {
        !self.pollers.borrow().is_empty() && Instant::now() >= self.tasks_deadline.get()
    }
}

pub(crate) fn try_current() -> Option<Rc<Local>> {
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
}

pub(crate) fn current() -> Rc<Local> {
    try_current().expect("this thread has no executor")
}

/// Serves [`spawn`], timers and sockets on the thread that made it, until it is dropped.
pub struct Executor {
    local: Rc<Local>,
    last_work: Cell<Instant>,
    last_socket_check: Cell<Instant>,
    /// When the last turn began or woke up, if it found work.
    busy_since: Cell<Option<Instant>>,
    ran_tasks: Cell<bool>,
}

impl Executor {
    pub fn new() -> io::Result<Self> {
        let (sockets, alarm) = Sockets::new()?;
        let inbox = Arc::new(Inbox {
            messages: SegQueue::new(),
            asleep: AtomicBool::new(false),
            alarm,
        });
        let local = Rc::new(Local {
            ready: RefCell::default(),
            inbox,
            pollers: RefCell::default(),
            busy: Cell::default(),
            tasks_deadline: Cell::new(Instant::now()),
            timers: Timers::default(),
            sockets,
        });
        assert!(
            CURRENT.replace(Some(local.clone())).is_none(),
            "a thread has one executor"
        );
        let now = Cell::new(Instant::now());
        Ok(Self {
            local,
            last_work: now.clone(),
            last_socket_check: now,
            busy_since: Cell::new(None),
            ran_tasks: Cell::new(false),
        })
    }

    /// Does what is ready, and returns whether anything was. With `may_sleep`, an idle thread sleeps for a moment.
    pub fn turn(&self, may_sleep: bool) -> bool {
        let mut now = Instant::now();
        if let Some(since) = self.busy_since.take() {
            self.local.busy.update(|busy| busy + (now - since));
        }
        let mut worked = self.run_pollers(now);
        if now - self.last_socket_check.get() >= SOCKET_INTERVAL {
            let idle = !worked && now - self.last_work.get() >= SPIN_BEFORE_SLEEP;
            self.wait(may_sleep && idle && self.local.ready.borrow().is_empty());
            if idle {
                now = Instant::now();
            }
            self.local.timers.fire(now);
            self.last_socket_check.set(now);
        }
        // What a poller has started often completes by the next turn, and is not to wait behind tasks a second time.
        let defers_tasks = worked && self.ran_tasks.get();
        worked |= self.read_inbox();
        self.ran_tasks.set(!defers_tasks && self.run_tasks());
        worked |= self.ran_tasks.get();
        if worked {
            self.last_work.set(now);
            self.busy_since.set(Some(now));
        }
        worked
    }

    /// For threads that have no other host.
    pub fn block_on<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        let task = spawn(future);
        while !task.is_finished() {
            self.turn(true);
        }
        task.now_or_never().expect("the task has finished")
    }

    fn run_pollers(&self, now: Instant) -> bool {
        // By index, since a poller may remove itself or another.
        let poller = |index| self.local.pollers.borrow().get(index).cloned();
        (0..)
            .map_while(poller)
            .fold(false, |worked, poller: Rc<dyn Poller>| poller.poll(now) | worked)
    }

    fn wait(&self, sleep: bool) {
        if !sleep {
            return self.local.sockets.wait(Duration::ZERO);
        }
        let inbox = &self.local.inbox;
        inbox.asleep.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.local.sockets.wait(if inbox.messages.is_empty() {
            SLEEP_MAX
        } else {
            Duration::ZERO
        });
        inbox.asleep.store(false, Ordering::SeqCst);
    }

    fn read_inbox(&self) -> bool {
        let messages = &self.local.inbox.messages;
        let count = messages.len();
        for message in std::iter::from_fn(|| messages.pop()).take(count) {
            match message {
                Message::Wake(task) => self.local.ready.borrow_mut().push_back(ManuallyDrop::into_inner(task)),
                Message::Call(call) => call(),
            }
        }
        count > 0
    }

    fn run_tasks(&self) -> bool {
        // Tasks that become ready meanwhile wait for the next turn, so that yielding really yields.
        let count = self.local.ready.borrow().len();
        if count == 0 {
            return false;
        }
        let deadline = Instant::now() + TASK_BUDGET;
        self.local.tasks_deadline.set(deadline);
        for task in std::iter::from_fn(|| self.local.ready.borrow_mut().pop_front()).take(count) {
            task.run();
            if Instant::now() >= deadline {
                break;
            }
        }
        true
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // Dropping a task can wake others.
        std::iter::from_fn(|| self.local.ready.borrow_mut().pop_front()).for_each(drop);
        CURRENT.take();
    }
}

/// Runs a future on this thread. Dropping the task cancels it; `detach` lets it run on.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    let inbox = current().inbox.clone();
    let (runnable, task) = async_task::spawn_local(future, move |runnable| match try_current() {
        Some(local) if Arc::ptr_eq(&local.inbox, &inbox) => local.ready.borrow_mut().push_back(runnable),
        _ => inbox.send(Message::Wake(ManuallyDrop::new(runnable))),
    });
    runnable.schedule();
    task
}

/// How long this thread's executor has spent in turns that found work.
pub fn busy_time() -> Duration {
    current().busy.get()
}

/// Lets everything else on this thread run first.
pub async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Removes its poller when dropped.
#[must_use]
pub struct PollerGuard(Rc<dyn Poller>, Rc<Local>);

pub fn register_poller(poller: Rc<dyn Poller>) -> PollerGuard {
    let local = current();
    local.pollers.borrow_mut().push(poller.clone());
    PollerGuard(poller, local)
}

impl Drop for PollerGuard {
    fn drop(&mut self) {
        self.1
            .pollers
            .borrow_mut()
            .retain(|poller| !Rc::ptr_eq(poller, &self.0));
    }
}

/// Reaches an executor from any thread. Sending never fails; what is sent to an executor that has ended never runs.
#[derive(Clone)]
pub struct Remote(Arc<Inbox>);

impl Remote {
    pub fn current() -> Self {
        Self(current().inbox.clone())
    }

    pub fn call(&self, call: impl FnOnce() + Send + 'static) {
        self.0.send(Message::Call(Box::new(call)));
    }

    /// Builds a future on the other thread and runs it there to its end, whether or not the result is awaited.
    pub fn run<T, F, M>(&self, make: M) -> impl Future<Output = T> + use<T, F, M>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        M: FnOnce() -> F + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.call(|| spawn(make().map(|result| drop(sender.send(result)))).detach());
        receiver.map(|result| result.expect("executors outlive the work that is sent to them"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Stop, TimedOut, sleep, timeout};

    #[test]
    fn work_and_wakes_cross_threads() {
        let stop = Stop::default();
        let token = stop.token();
        let (sender, receiver) = std::sync::mpsc::channel();
        let thread = std::thread::spawn(move || {
            let executor = Executor::new().unwrap();
            sender.send(Remote::current()).unwrap();
            executor.block_on(async move { token.stopped().await });
        });
        let (remote, other_thread) = (receiver.recv().unwrap(), thread.thread().id());
        Executor::new().unwrap().block_on(async move {
            for _ in 0..1000 {
                assert_eq!(remote.run(|| async { std::thread::current().id() }).await, other_thread);
            }
            stop.stop().await;
        });
        thread.join().unwrap();
    }

    #[test]
    fn a_busy_poller_gets_two_turns_for_each_of_the_tasks() {
        struct Busy(Cell<u32>);
        impl Poller for Busy {
            fn poll(&self, _: Instant) -> bool {
                self.0.update(|turns| turns + 1);
                true
            }
        }
        Executor::new().unwrap().block_on(async {
            let busy = Rc::new(Busy(Cell::new(0)));
            let _polling = register_poller(busy.clone());
            for _ in 0..10 {
                yield_now().await;
            }
            assert_eq!(busy.0.get(), 20);
        });
    }

    #[test]
    fn a_task_that_yields_for_ever_starves_no_timer() {
        Executor::new().unwrap().block_on(async {
            let spinner = async {
                loop {
                    yield_now().await;
                }
            };
            assert_eq!(timeout(Duration::from_millis(1), spinner).await, Err::<(), _>(TimedOut));
            assert_eq!(
                timeout(Duration::from_secs(3600), sleep(Duration::from_millis(1))).await,
                Ok(())
            );
        });
    }
}
