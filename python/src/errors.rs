//! From the client's errors to the package's exceptions, which `_errors.py` defines.

use kantele_client::s3::{Error, Report};
use pyo3::prelude::*;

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
        let arguments = (error.to_string(), &self.bucket, &self.key, status, code);
        match module(py).and_then(|module| module.call_method1(class, arguments)) {
            Ok(exception) => PyErr::from_value(exception),
            Err(failure) => failure,
        }
    }
}

fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("kantele._errors")
}

/// The exception of a batch in which some keys have failed. `results` has their exceptions in their places.
pub fn batch_exception(results: Bound<'_, PyAny>) -> PyErr {
    match module(results.py()).and_then(|module| module.call_method1("batch_error", (results,))) {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

/// Logs why a payload went by HTTP, if one of these did.
pub fn log_fallback<'a>(py: Python<'_>, reports: impl IntoIterator<Item = &'a Report>) -> PyResult<()> {
    if let Some(reason) = reports.into_iter().find_map(|report| report.fallback.as_ref()) {
        module(py)?.call_method1("log_fallback", (reason,))?;
    }
    Ok(())
}
