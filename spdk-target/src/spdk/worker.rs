//! One executor on each reactor, turned by an SPDK poller. On the main reactor it runs in the application thread.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_channel::oneshot;
use kantele_runtime::{Executor, Remote};
use spdk_sys as sys;

use super::{AppThread, c_text};

thread_local! {
    /// Operations that the bdev layer has. Their completions are polled for, so the thread must not sleep.
    pub(super) static IN_FLIGHT: Cell<usize> = const { Cell::new(0) };
    static AFTER_STOP: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
    static IS_MAIN: Cell<bool> = const { Cell::new(false) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// The NVMe-oF target and a raid's rebuild run in SPDK threads of their own, which cannot end a reactor's sleep.
static SPDK_HAS_WORK: AtomicBool = AtomicBool::new(false);

struct Worker {
    executor: Executor,
    poller: *mut sys::spdk_poller,
    busy_poll: bool,
    busy_ticks: u64,
}

/// Whether SPDK may be called here. Code runs on a reactor only inside our SPDK thread there.
pub(super) fn is_worker() -> bool {
    IS_WORKER.get()
}

/// A task can open a bdev in the very turn that asks for the stop, and only this worker can close it again.
fn take_stop() -> Option<Box<dyn FnOnce()>> {
    let after_stop = AFTER_STOP.take()?;
    if AppThread::of_main_worker().is_some_and(super::Bdev::any_open) {
        AFTER_STOP.set(Some(after_stop));
        return None;
    }
    Some(after_stop)
}

unsafe extern "C" fn poll(argument: *mut c_void) -> c_int {
    // SAFETY: this is the box from `start_here`, which only this poller uses. Pollers do not nest.
    let worker = unsafe { &mut *argument.cast::<Worker>() };
    // SAFETY: this is an SPDK thread.
    let busy_ticks = unsafe { sys::kantele_thread_busy_ticks() };
    // SPDK's own work often goes on in a message to itself, which a sleep would delay.
    let spdk_is_idle = std::mem::replace(&mut worker.busy_ticks, busy_ticks) == busy_ticks;
    if IS_MAIN.get() {
        // SAFETY: this is the application thread.
        let has_work = unsafe { sys::kantele_spdk_has_work() };
        if SPDK_HAS_WORK.load(Relaxed) != has_work {
            SPDK_HAS_WORK.store(has_work, Relaxed);
        }
    }
    let must_poll = worker.busy_poll || IN_FLIGHT.get() > 0 || SPDK_HAS_WORK.load(Relaxed);
    let worked = worker.executor.turn(spdk_is_idle && !must_poll);
    if let Some(after_stop) = take_stop() {
        // SAFETY: a poller may unregister itself, and is not called again; so the box can go.
        unsafe {
            sys::spdk_poller_unregister(&raw mut worker.poller);
            drop(Box::from_raw(argument.cast::<Worker>()));
        }
        IS_WORKER.set(false);
        after_stop();
    }
    worked.into()
}

/// # Safety
/// This is an SPDK thread, and the only one of ours on its reactor.
unsafe fn start_here(busy_poll: bool) -> io::Result<Remote> {
    let worker = Box::into_raw(Box::new(Worker {
        executor: Executor::new()?,
        poller: null_mut(),
        busy_poll,
        busy_ticks: 0,
    }));
    // SAFETY: the box lives until the poller frees it.
    unsafe {
        sys::kantele_thread_bind();
        (*worker).poller = sys::spdk_poller_register_named(Some(poll), worker.cast(), 0, c"kantele".as_ptr());
        assert!(!(*worker).poller.is_null(), "SPDK is out of heap memory");
    }
    IS_WORKER.set(true);
    Ok(Remote::current())
}

fn exit_thread() {
    // SAFETY: it is called in an SPDK thread of ours that has no poller left.
    unsafe { sys::spdk_thread_exit(sys::spdk_get_thread()) };
}

impl AppThread {
    /// The reactors' cores, the main one first.
    pub fn cores(self) -> Vec<u32> {
        // SAFETY: SPDK's environment is up, and these only read it.
        let (main, first) = unsafe { (sys::spdk_env_get_current_core(), sys::spdk_env_get_first_core()) };
        let all = std::iter::successors(Some(first), |&core| {
            // SAFETY: as above.
            Some(unsafe { sys::spdk_env_get_next_core(core) }).filter(|&next| next != u32::MAX)
        });
        std::iter::once(main).chain(all.filter(|&core| core != main)).collect()
    }

    pub fn start_main_worker(self, busy_poll: bool) -> io::Result<Remote> {
        IS_MAIN.set(true);
        // SAFETY: no other thread of ours is made for the main core.
        unsafe { start_here(busy_poll) }
    }

    /// `after` runs once the executor is gone.
    pub fn stop_main_worker(self, after: impl FnOnce() + 'static) {
        AFTER_STOP.set(Some(Box::new(after)));
    }

    /// Once for each core but the main one.
    pub async fn start_worker(self, core: u32, busy_poll: bool) -> io::Result<Remote> {
        type Start = (bool, oneshot::Sender<io::Result<Remote>>);
        unsafe extern "C" fn start(argument: *mut c_void) {
            // SAFETY: this is the box from below, on the new thread.
            let (busy_poll, started) = *unsafe { Box::from_raw(argument.cast::<Start>()) };
            // SAFETY: it is the one thread that is made for this core.
            drop(started.send(unsafe { start_here(busy_poll) }.inspect_err(|_| exit_thread())));
        }
        // SAFETY: SPDK copies the name.
        let thread = unsafe { sys::kantele_thread_create(c_text(&format!("kantele_{core}")).as_ptr(), core) };
        if thread.is_null() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let (started, remote) = oneshot::channel();
        // SAFETY: the thread exists, and `start` takes the box.
        unsafe {
            sys::kantele_thread_send(
                thread,
                Some(start),
                Box::into_raw(Box::<Start>::new((busy_poll, started))).cast(),
            )
        };
        remote.await.expect("the message is delivered")
    }

    /// For a worker from [`AppThread::start_worker`] that has no work left.
    pub async fn stop_worker(self, worker: &Remote) {
        let (stopped, done) = oneshot::channel::<()>();
        worker.call(|| {
            AFTER_STOP.set(Some(Box::new(|| {
                exit_thread();
                drop(stopped);
            })));
        });
        let _ = done.await;
    }

    /// For a task on the main worker.
    pub fn of_main_worker() -> Option<Self> {
        // SAFETY: the main worker runs in the application thread.
        (IS_MAIN.get() && is_worker()).then(|| unsafe { Self::assume() })
    }
}
