//! The work of the calls that move values, or are about many keys. It runs on the client's threads.

use std::sync::Arc;

use kantele_client::s3::{Client, Error, Get, Put, Report};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::call::Finisher;
use crate::errors::{Subject, batch_exception, note_fallback};
use crate::keys::Keys;
use crate::memory::{Buffer, Places, Storage};

/// What a get asks for before it knows the object's size.
const FIRST_BYTES: usize = 256 << 10;
/// How often a get begins anew because its object has been replaced meanwhile.
const ATTEMPTS_MAX: usize = 3;
const PRECONDITION_FAILED: u16 = 412;

/// The keys of one bucket that a call is about.
pub struct Batch {
    pub bucket: String,
    pub keys: Keys,
}

/// Which bytes of its objects a batch gets. Each list is empty, or has an entry for each key.
pub struct Ranges {
    pub offsets: Vec<u64>,
    pub etags: Vec<String>,
    /// Whether an object counts as missing unless the range is all that is left of it, and fills its memory.
    pub is_exact: bool,
}

impl FromPyObject<'_, '_> for Batch {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (bucket, keys) = pair.extract()?;
        Ok(Self { bucket, keys })
    }
}

impl Batch {
    pub fn subject(&self) -> Subject {
        Subject::bucket(&self.bucket)
    }

    pub fn require_one_each(&self, py: Python<'_>, what: &str, count: usize) -> PyResult<()> {
        if count == self.keys.len() {
            return Ok(());
        }
        let error = Error::Config(format!("there are {} keys and {count} {what}", self.keys.len()));
        Err(self.subject().exception(py, &error))
    }

    /// The list of the keys' results. If some keys have failed, it is in their exception.
    fn list<T: for<'py> IntoPyObject<'py>>(
        &self,
        py: Python<'_>,
        results: impl IntoIterator<Item = Result<T, Error>>,
    ) -> PyResult<Py<PyAny>> {
        let mut failed = Vec::new();
        let mut values = Vec::with_capacity(self.keys.len());
        for (index, result) in results.into_iter().enumerate() {
            values.push(match result {
                Ok(value) => value.into_py_any(py)?,
                Err(error) => {
                    failed.push(index);
                    let subject = Subject::object(&self.bucket, self.keys.get(index));
                    subject.exception_value(py, &error)?.unbind()
                }
            });
        }
        let list = PyList::new(py, values)?;
        if !failed.is_empty() {
            return Err(batch_exception(&list, &failed)?);
        }
        Ok(list.into_any().unbind())
    }

    pub fn exists(self, client: &Client) -> Result<Finisher, Error> {
        let sizes = client.lookup_many(&self.bucket, &self.keys.list())?;
        let is_there = |size: Result<Option<u64>, Error>| size.map(|size| size.is_some());
        Ok(Box::new(move |py| self.list(py, sizes.into_iter().map(is_there))))
    }

    pub fn delete(self, client: &Client) -> Result<Finisher, Error> {
        let results = client.delete_many(&self.bucket, &self.keys.list())?;
        Ok(Box::new(move |py| {
            self.list(py, results.into_iter().map(|result| result.map(|()| None::<u64>)))?;
            Ok(py.None())
        }))
    }

    pub fn put(self, client: &Client, places: &Places) -> Result<Finisher, Error> {
        let memory = places.adopt(client)?;
        let puts = (0..self.keys.len()).map(|index| Put::new(self.keys.get(index), memory.pieces(index)));
        let reports = client.put_many(&self.bucket, puts.collect())?;
        Ok(Box::new(move |py| {
            note_fallback(py, reports.iter().flatten());
            self.list(py, reports.into_iter().map(|report| report.map(|_| None::<u64>)))?;
            Ok(py.None())
        }))
    }

    pub fn get(self, client: &Client, places: &Places, ranges: &Ranges) -> Result<Finisher, Error> {
        let memory = places.adopt(client)?;
        let offset_of = |index| ranges.offsets.get(index).copied().unwrap_or(0);
        let gets = (0..self.keys.len()).map(|index| {
            Get::new(self.keys.get(index), memory.pieces_mut(index))
                .at(offset_of(index))
                .of_version(ranges.etags.get(index).map_or("", String::as_str))
        });
        let mut reports = client.get_many(&self.bucket, gets.collect())?;
        if ranges.is_exact {
            for (index, report) in reports.iter_mut().enumerate() {
                let wanted = offset_of(index).saturating_add(places.bytes_of(index));
                if let Ok(report) = report {
                    report.take_if(|report| report.object_bytes != wanted);
                }
            }
        }
        Ok(Box::new(move |py| {
            note_fallback(py, reports.iter().flatten().flatten());
            let count_of = |report: Option<Report>| report.map(|report| report.bytes);
            self.list(py, reports.into_iter().map(|report| report.map(count_of)))
        }))
    }
}

/// One object that a call is about.
pub struct Object {
    pub bucket: String,
    pub key: String,
}

impl FromPyObject<'_, '_> for Object {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (bucket, key) = pair.extract()?;
        Ok(Self { bucket, key })
    }
}

impl Object {
    pub fn subject(&self) -> Subject {
        Subject::object(&self.bucket, &self.key)
    }

    pub fn put(&self, client: &Client, places: &Places) -> Result<Finisher, Error> {
        let memory = places.adopt(client)?;
        let report = client.put_pieces(&self.bucket, Put::new(&self.key, memory.pieces(0)))?;
        Ok(Box::new(move |py| {
            note_fallback(py, [&report]);
            Ok(py.None())
        }))
    }

    fn fill(&self, client: &Client, places: &Places, offset: u64, etag: &str) -> Result<Report, Error> {
        let memory = places.adopt(client)?;
        let get = Get::new(&self.key, memory.pieces_mut(0)).at(offset).of_version(etag);
        client.get_pieces(&self.bucket, get)
    }

    pub fn get_into(&self, client: &Client, places: &Places, offset: u64, etag: &str) -> Result<Finisher, Error> {
        let report = self.fill(client, places, offset, etag)?;
        Ok(Box::new(move |py| {
            note_fallback(py, [&report]);
            report.bytes.into_py_any(py)
        }))
    }

    pub fn get(&self, client: &Client) -> Result<Finisher, Error> {
        let mut attempts = 1;
        let (storage, report) = loop {
            match self.get_one_version(client) {
                Err(Error::Service { status, .. }) if status == PRECONDITION_FAILED && attempts < ATTEMPTS_MAX => {}
                outcome => break outcome?,
            }
            attempts += 1;
        };
        Ok(Box::new(move |py| {
            note_fallback(py, [&report]);
            Buffer(Arc::new(storage)).into_py_any(py)
        }))
    }

    fn get_one_version(&self, client: &Client) -> Result<(Storage, Report), Error> {
        let allocate = |bytes: u64| {
            let action = "allocate memory for the object";
            let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
            Storage::private(bytes).map_err(|cause| Error::System { action, cause })
        };
        let front = allocate(FIRST_BYTES as u64)?;
        let first = self.fill(client, &Places::of_storage(&front, 0..FIRST_BYTES), 0, "")?;
        let mut whole = allocate(first.object_bytes)?;
        let copied = whole.copy_front_of(&front);
        if copied < whole.extent.bytes {
            let rest = Places::of_storage(&whole, copied..whole.extent.bytes);
            self.fill(client, &rest, first.bytes, &first.etag)?;
        }
        Ok((whole, first))
    }
}
