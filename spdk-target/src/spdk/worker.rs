//! Starting, turning and stopping the workers: one executor on each reactor, turned by an SPDK poller.
//!
//! Invariants:
//! - A worker sleeps only while neither it nor SPDK has anything that is polled for.
//! - The main worker does not stop while a bdev is open, since only it can close one.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_channel::oneshot;
use kantele_runtime::{Executor, Remote};
use spdk_sys as sys;

use super::bdev::Bdev;
use super::text;
use super::thread::{self, AppThread, Role};

/// What runs once a worker's executor is gone.
type AfterStop = Box<dyn FnOnce()>;

thread_local! {
    /// Set to ask this thread's worker to stop at the end of a turn.
    static STOP_REQUEST: Cell<Option<AfterStop>> = const { Cell::new(None) };
}

/// The NVMe-oF target and a raid's rebuild run in SPDK threads of their own, which cannot end a reactor's sleep.
/// The main worker finds out whether they exist, and tells the other workers here.
static SPDK_HAS_WORK: AtomicBool = AtomicBool::new(false);

struct Worker {
    executor: Executor,
    poller: *mut sys::spdk_poller,
    /// The operator has forbidden sleeping.
    busy_poll: bool,
    /// How long the SPDK thread had been busy when the last turn began.
    busy_ticks: u64,
}

impl Worker {
    fn may_sleep(&mut self) -> bool {
        // SAFETY: a worker runs in an SPDK thread.
        let busy_ticks = unsafe { sys::kantele_thread_busy_ticks() };
        // SPDK's own work often goes on in a message to itself, which a sleep would delay.
        let spdk_was_busy = busy_ticks != self.busy_ticks;
        self.busy_ticks = busy_ticks;

        let must_poll = self.busy_poll || thread::ios_in_flight() > 0 || SPDK_HAS_WORK.load(Ordering::Relaxed);
        !spdk_was_busy && !must_poll
    }
}

fn publish_whether_spdk_has_work(_: AppThread) {
    // SAFETY: this is the application thread.
    let has_work = unsafe { sys::kantele_spdk_has_work() };
    // A store on every turn would take the cache line from the other workers.
    if SPDK_HAS_WORK.load(Ordering::Relaxed) != has_work {
        SPDK_HAS_WORK.store(has_work, Ordering::Relaxed);
    }
}

/// Takes the request to stop, if there is one and the worker can stop now.
fn take_stop_request() -> Option<AfterStop> {
    let after_stop = STOP_REQUEST.take()?;
    // A task can open a bdev in the very turn that asks for the stop, and only this worker can close it again.
    if AppThread::of_main_worker().is_some_and(Bdev::any_open) {
        STOP_REQUEST.set(Some(after_stop));
        return None;
    }
    Some(after_stop)
}

/// The SPDK poller. It returns whether there was work.
unsafe extern "C" fn poll(argument: *mut c_void) -> c_int {
    // SAFETY: this is the box from `start_here`, which only this poller uses. Pollers do not nest.
    let worker = unsafe { &mut *argument.cast::<Worker>() };
    if let Some(app) = AppThread::of_main_worker() {
        publish_whether_spdk_has_work(app);
    }
    let may_sleep = worker.may_sleep();
    let worked = worker.executor.turn(may_sleep);

    if let Some(after_stop) = take_stop_request() {
        // SAFETY: a poller may unregister itself, and is not called again; so the box can go, and the worker with it.
        unsafe {
            sys::spdk_poller_unregister(&raw mut worker.poller);
            drop(Box::from_raw(argument.cast::<Worker>()));
            thread::set_role(Role::Outsider);
        }
        after_stop();
    }
    worked.into()
}

/// Makes the current SPDK thread a worker.
///
/// # Safety
/// This is an SPDK thread, and the only one of ours on its reactor. Only the application thread is the main worker.
unsafe fn start_here(role: Role, busy_poll: bool) -> io::Result<Remote> {
    assert!(!thread::is_worker(), "a reactor has one worker");
    let worker = Box::into_raw(Box::new(Worker {
        executor: Executor::new()?,
        poller: null_mut(),
        busy_poll,
        busy_ticks: 0,
    }));
    // SAFETY: the box lives until the poller frees it, and the caller vouches for the role.
    unsafe {
        sys::kantele_thread_bind();
        let poller = sys::spdk_poller_register_named(Some(poll), worker.cast(), 0, c"kantele".as_ptr());
        assert!(!poller.is_null(), "SPDK is out of heap memory");
        (*worker).poller = poller;
        thread::set_role(role);
    }
    Ok(Remote::current())
}

/// The first message to a new SPDK thread.
struct StartRequest {
    busy_poll: bool,
    reply: oneshot::Sender<io::Result<Remote>>,
}

unsafe extern "C" fn on_start_request(argument: *mut c_void) {
    // SAFETY: this is the box from `start_worker`, which is delivered once.
    let request = unsafe { Box::from_raw(argument.cast::<StartRequest>()) };
    // SAFETY: this is the one thread that is made for this core.
    let started = unsafe { start_here(Role::OtherWorker, request.busy_poll) };
    if started.is_err() {
        exit_thread();
    }
    // The main worker may have stopped waiting.
    let _ = request.reply.send(started);
}

fn exit_thread() {
    // SAFETY: it is called in an SPDK thread of ours that has no poller left.
    unsafe { sys::spdk_thread_exit(sys::spdk_get_thread()) };
}

impl AppThread {
    /// Makes the application thread the main worker.
    pub fn start_main_worker(self, busy_poll: bool) -> io::Result<Remote> {
        // SAFETY: this is the application thread, and no other thread of ours is made for the main core.
        unsafe { start_here(Role::MainWorker, busy_poll) }
    }

    /// Stops the main worker as soon as no bdev is open. `after_stop` runs once the executor is gone.
    pub fn stop_main_worker(self, after_stop: impl FnOnce() + 'static) {
        STOP_REQUEST.set(Some(Box::new(after_stop)));
    }

    /// Starts a worker in a new SPDK thread. Call this at most once for each core, and not for the main one.
    pub async fn start_worker(self, core: u32, busy_poll: bool) -> io::Result<Remote> {
        assert_ne!(core, self.main_core());
        let name = text::to_c(&format!("kantele_{core}"));
        // SAFETY: SPDK copies the name.
        let thread = unsafe { sys::kantele_thread_create(name.as_ptr(), core) };
        if thread.is_null() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let (reply, started) = oneshot::channel();
        let request = Box::into_raw(Box::new(StartRequest { busy_poll, reply }));
        // SAFETY: the thread exists, and `on_start_request` takes the box.
        unsafe { sys::kantele_thread_send(thread, Some(on_start_request), request.cast()) };
        started.await.expect("the message is delivered")
    }

    /// Stops a worker from [`AppThread::start_worker`] that has no work left, and waits until it has stopped.
    pub async fn stop_worker(self, worker: &Remote) {
        let (running, stopped) = oneshot::channel::<()>();
        let after_stop = || {
            exit_thread();
            drop(running);
        };
        worker.call(|| STOP_REQUEST.set(Some(Box::new(after_stop))));
        let _closed = stopped.await;
    }
}
