//! A call that has been submitted, and the Python objects that are held for it.

use std::collections::VecDeque;
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use kantele_client::s3::{CallQueue, Error, Pending};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::{Subject, copy_of};
use crate::memory::Holdings;
use crate::per_process::Owned;
use crate::settings::duration_of;
use crate::terms::Terms;

/// How soon a wait notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// How long an interrupted call gets to end before the interruption goes on.
const INTERRUPT_GRACE_SECONDS: f64 = 1.0;

/// Makes the Python value of a call's result.
pub type Finisher = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub fn finisher<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Finisher {
    Box::new(|py| value.into_py_any(py))
}

/// `None` once its result has been taken. It is locked for writing only when the call is done.
type Running = Owned<RwLock<Option<Pending<Finisher>>>>;

/// The calls whose handles were dropped while they ran. Each submission looks whether the oldest are done.
static ORPHANS: Mutex<VecDeque<(Running, Holdings)>> = Mutex::new(VecDeque::new());

/// A forked child has no thread that could use the call's memory, so there it counts as done.
fn is_done_within(running: &Running, patience: Duration) -> bool {
    let Some(pending) = running.get() else { return true };
    let pending = pending.read().unwrap();
    pending.as_ref().is_none_or(|pending| pending.is_done_within(patience))
}

pub fn release_orphans(_: Python<'_>) {
    let mut orphans = ORPHANS.lock().unwrap();
    let mut done = Vec::new();
    while let Some(orphan) = orphans.pop_front() {
        if !is_done_within(&orphan.0, Duration::ZERO) {
            orphans.push_back(orphan);
            break;
        }
        done.push(orphan);
    }
    // Releasing an object can run Python code, which may submit a call.
    drop(orphans);
    drop(done);
}

/// A call that runs in the background. Dropping it leaves the call running.
#[pyclass(frozen, generic, module = "kantele")]
pub struct Call {
    /// `None` only while this is being dropped.
    running: Option<Running>,
    holdings: Mutex<Holdings>,
    subject: Subject,
    outcome: PyOnceLock<PyResult<Py<PyAny>>>,
}

impl Call {
    pub fn submit(
        py: Python<'_>,
        queue: &CallQueue,
        subject: Subject,
        terms: Terms,
        holdings: Holdings,
        work: impl FnOnce() -> Result<Finisher, Error> + Send + 'static,
    ) -> PyResult<Self> {
        let notify = move || {
            if let Some(descriptor) = terms.notify {
                // A descriptor that takes no more is readable already.
                let _ = rustix::io::write(descriptor, &1_u64.to_ne_bytes());
            }
        };
        let pending = queue.submit(terms.timeout, work, notify);
        let pending = pending.map_err(|error| subject.exception(py, &error))?;
        let call = Self {
            running: Some(Owned::new(RwLock::new(Some(pending)))),
            holdings: Mutex::new(holdings),
            subject,
            outcome: PyOnceLock::new(),
        };
        if terms.blocks {
            call.wait_or_cancel(py)?;
        }
        Ok(call)
    }

    /// Waits for the call's end, and cancels it if a signal's handler raises, as for Ctrl-C.
    ///
    /// Python code cannot do this: the handler may raise before that code has the call, which would then run on.
    fn wait_or_cancel(&self, py: Python<'_>) -> PyResult<()> {
        let Err(interruption) = self.wait(py, None) else {
            return Ok(());
        };
        self.cancel();
        self.wait(py, Some(INTERRUPT_GRACE_SECONDS))?;
        Err(interruption)
    }

    fn running(&self) -> &Running {
        self.running.as_ref().expect("the call is in use")
    }

    /// Lets go of the objects of a call that is done.
    fn release(&self) {
        let holdings = std::mem::take(&mut *self.holdings.lock().unwrap());
        drop(holdings);
    }

    fn take_outcome(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let Some(pending) = self.running().get() else {
            return Err(PyRuntimeError::new_err(
                "the call belongs to the process that this one was forked from",
            ));
        };
        let Some(pending) = pending.write().unwrap().take() else {
            return Err(PyRuntimeError::new_err("the call has panicked"));
        };
        match pending.wait() {
            Ok(finish) => finish(py),
            Err(error) => Err(self.subject.exception(py, &error)),
        }
    }
}

#[pymethods]
impl Call {
    /// Whether the call has ended. From then on nothing touches its memory.
    fn done(&self) -> bool {
        let is_done = is_done_within(self.running(), Duration::ZERO);
        if is_done {
            self.release();
        }
        is_done
    }

    /// Waits for the call's end, for at most `timeout` seconds, and returns whether it has come.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let patience = duration_of("timeout", timeout.unwrap_or(f64::INFINITY));
        let patience = patience.map_err(|error| self.subject.exception(py, &error))?;
        let began = Instant::now();
        let running = self.running();
        while !self.done() {
            py.check_signals()?;
            let Some(left) = patience.checked_sub(began.elapsed()) else {
                return Ok(false);
            };
            py.detach(|| is_done_within(running, left.min(SIGNAL_INTERVAL)));
        }
        Ok(true)
    }

    /// Asks the call to end with `CancelledError`. What it has sent to the server may still take effect.
    fn cancel(&self) {
        if let Some(pending) = self.running().get()
            && let Some(pending) = &*pending.read().unwrap()
        {
            pending.cancel();
        }
    }

    /// Waits for the call, and returns its result or raises its error.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.wait(py, None)?;
        match self.outcome.get_or_init(py, || self.take_outcome(py)) {
            Ok(value) => Ok(value.clone_ref(py)),
            // A kept exception would hold the frames of its traceback, and through them this call, for ever.
            Err(error) => Err(copy_of(py, error)),
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let running = self.running.take().expect("a call is dropped once");
        if !is_done_within(&running, Duration::ZERO) {
            let holdings = std::mem::take(self.holdings.get_mut().unwrap());
            ORPHANS.lock().unwrap().push_back((running, holdings));
        }
    }
}
