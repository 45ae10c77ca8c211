//! From the client's errors to the package's exceptions, which `_errors.py` defines. They are made without running their
//! Python code.

use std::sync::Mutex;

use kantele_client::s3::{Error, Report};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

static CLASSES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
/// Why a payload went by HTTP, until Python has fetched that for its log. It is locked only under the interpreter's lock.
static FALLBACK: Mutex<Option<String>> = Mutex::new(None);

pub fn import_classes(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    let module = CLASSES.get_or_try_init(py, || py.import("kantele._errors").map(Bound::unbind))?;
    Ok(module.bind(py))
}

/// An exception of a class, with no attributes yet.
fn blank<'py>(class: &Bound<'py, PyAny>, cause: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let exception = class.call_method1("__new__", (class,))?;
    exception.setattr("args", (cause,))?;
    Ok(exception)
}

/// An exception of a class, with the attributes of another.
fn like<'py>(class: &Bound<'py, PyAny>, other: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let exception = blank(class, &other.getattr("cause")?)?;
    exception
        .getattr("__dict__")?
        .call_method1("update", (other.getattr("__dict__")?,))?;
    Ok(exception)
}

/// An error that can be raised again, without the traceback of the last time.
pub fn copy_of(py: Python<'_>, error: &PyErr) -> PyErr {
    like(&error.get_type(py), error.value(py)).map_or_else(|_| error.clone_ref(py), PyErr::from_value)
}

/// What a call is about.
#[derive(Clone, Default)]
pub struct Subject {
    pub bucket: Option<String>,
    pub key: Option<String>,
}

impl Subject {
    pub fn bucket(bucket: &str) -> Self {
        Self {
            bucket: Some(bucket.into()),
            key: None,
        }
    }

    pub fn object(bucket: &str, key: &str) -> Self {
        Self {
            bucket: Some(bucket.into()),
            key: Some(key.into()),
        }
    }

    pub fn exception(&self, py: Python<'_>, error: &Error) -> PyErr {
        self.exception_value(py, error)
            .map_or_else(|failure| failure, PyErr::from_value)
    }

    pub fn exception_value<'py>(&self, py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
        let (status, code) = match error {
            Error::Service { status, code, .. } => (Some(*status), Some(code.as_str())),
            _ => (None, None),
        };
        let class = match error {
            Error::Service { status: 404, .. } => "NotFoundError",
            Error::Service { status: 401 | 403, .. } if code != Some("QuotaExceeded") => "AccessError",
            Error::Service { status: 502..=504, .. } | Error::Unanswered { .. } => "UnavailableError",
            Error::Config(_) | Error::BadRange => "ArgumentError",
            Error::TimedOut => "DeadlineError",
            Error::Cancelled => "CancelledError",
            _ => "Error",
        };
        let cause = error.to_string().into_pyobject(py)?;
        let exception = blank(&import_classes(py)?.getattr(class)?, &cause)?;
        exception.setattr("cause", cause)?;
        exception.setattr("bucket", &self.bucket)?;
        exception.setattr("key", &self.key)?;
        exception.setattr("status", status)?;
        exception.setattr("code", code)?;
        Ok(exception)
    }
}

/// The exception of a batch in which the keys at these places have failed. `results` has their exceptions there.
pub fn batch_exception(results: &Bound<'_, PyList>, failed: &[usize]) -> PyResult<PyErr> {
    let first = results.get_item(failed[0])?;
    let exception = like(&import_classes(results.py())?.getattr("BatchError")?, &first)?;
    let cause = first.getattr("cause")?;
    exception.setattr(
        "cause",
        format!("{cause} ({} of {} keys failed)", failed.len(), results.len()),
    )?;
    exception.setattr("results", results)?;
    Ok(PyErr::from_value(exception))
}

/// Notes why a payload went by HTTP, if one of these did.
pub fn note_fallback<'a>(_: Python<'_>, reports: impl IntoIterator<Item = &'a Report>) {
    if let Some(reason) = reports.into_iter().find_map(|report| report.fallback.clone()) {
        *FALLBACK.lock().unwrap() = Some(reason);
    }
}

#[pyfunction]
pub fn take_fallback() -> Option<String> {
    FALLBACK.lock().unwrap().take()
}
