//! The calls of one client. Each is submitted, and returns at once unless its terms say to block.
#![expect(clippy::too_many_arguments, reason = "these are Python's keywords")]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use kantele_client::s3::{CallQueue, Client, Config, Error, Listing, StreamedUpload};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::call::{Call, Finisher, finisher, release_orphans};
use crate::connection::Connection;
use crate::errors::Subject;
use crate::memory::{Access, Buffer, Holdings, Placer, Places, Pools, Storage};
use crate::objects::{self, Upload};
use crate::per_process::PerProcess;
use crate::settings::Settings;
use crate::terms::Terms;
use crate::values::{Batch, Object, Ranges};

/// Further calls wait their turn.
const CALLS_AT_ONCE_MAX: usize = 32;

struct Process {
    queue: CallQueue,
    connection: Arc<Connection>,
}

#[pyclass(frozen, module = "kantele._native")]
pub struct Session {
    config: Config,
    process: PerProcess<Process>,
    pools: Pools,
    is_closed: AtomicBool,
}

/// What a call does that gives nothing back.
fn nothing(_: ()) -> Finisher {
    finisher(None::<u64>)
}

impl Session {
    fn submit(
        &self,
        py: Python<'_>,
        subject: Subject,
        terms: Terms,
        holdings: Holdings,
        work: impl FnOnce(&Client) -> Result<Finisher, Error> + Send + 'static,
    ) -> PyResult<Call> {
        release_orphans(py);
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(subject.exception(py, &Error::Config("the client has been closed".into())));
        }
        let process = self.process.get_or_make(py, || Process {
            queue: CallQueue::new(CALLS_AT_ONCE_MAX),
            connection: Arc::new(Connection::new(self.config.clone())),
        });
        let connection = process.connection.clone();
        Call::submit(py, &process.queue, subject, terms, holdings, move || {
            work(connection.client()?)
        })
    }

    /// Submits a call that uses no memory of Python's.
    fn ask(
        &self,
        py: Python<'_>,
        subject: Subject,
        terms: Terms,
        work: impl FnOnce(&Client) -> Result<Finisher, Error> + Send + 'static,
    ) -> PyResult<Call> {
        self.submit(py, subject, terms, Holdings::default(), work)
    }

    fn place_one(&self, value: &Bound<'_, PyAny>, access: Access) -> PyResult<(Holdings, Places)> {
        let mut placer = Placer::new(&self.pools, access);
        placer.add_value(value)?;
        Ok(placer.finish())
    }

    fn place_each(&self, batch: &Batch, values: &Bound<'_, PyAny>, access: Access) -> PyResult<(Holdings, Places)> {
        let mut placer = Placer::new(&self.pools, access);
        for value in values.try_iter()? {
            placer.add_value(&value?)?;
        }
        let (holdings, places) = placer.finish();
        batch.require_one_each(values.py(), "memories", places.value_count())?;
        Ok((holdings, places))
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let config = settings.into_config();
        Ok(Self {
            config: config.map_err(|error| Subject::default().exception(py, &error))?,
            process: PerProcess::default(),
            pools: Pools::default(),
            is_closed: AtomicBool::new(false),
        })
    }

    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.pools.clear(py);
        self.process.clear(py);
        release_orphans(py);
    }

    fn allocate(&self, size: usize) -> PyResult<Buffer> {
        let buffer = Buffer::allocate(size, Storage::shared)?;
        self.pools.add_allocated(buffer.0.pool().expect("it is shared"));
        Ok(buffer)
    }

    fn register(&self, pool: &Bound<'_, PyAny>) -> PyResult<()> {
        self.pools.register(pool)
    }

    fn unregister(&self, pool: &Bound<'_, PyAny>) -> PyResult<()> {
        release_orphans(pool.py());
        self.pools.unregister(pool)
    }

    fn transport(&self, py: Python<'_>, terms: Terms) -> PyResult<Call> {
        self.ask(py, Subject::default(), terms, |client| {
            Ok(finisher((
                client.transport().name(),
                client.transport_reason().to_owned(),
            )))
        })
    }

    fn staging_reason(&self, py: Python<'_>, terms: Terms, memory: &Bound<'_, PyAny>) -> PyResult<Call> {
        let (holdings, places) = self.place_one(memory, Access::Read)?;
        self.submit(py, Subject::default(), terms, holdings, move |client| {
            Ok(finisher(places.adopt(client)?.staging_reason(client.transport())))
        })
    }

    fn put(&self, py: Python<'_>, terms: Terms, object: Object, data: &Bound<'_, PyAny>) -> PyResult<Call> {
        let (holdings, places) = self.place_one(data, Access::Read)?;
        self.submit(py, object.subject(), terms, holdings, move |client| {
            object.put(client, &places)
        })
    }

    fn get(&self, py: Python<'_>, terms: Terms, object: Object) -> PyResult<Call> {
        self.ask(py, object.subject(), terms, move |client| object.get(client))
    }

    fn get_into(
        &self,
        py: Python<'_>,
        terms: Terms,
        object: Object,
        memory: &Bound<'_, PyAny>,
        offset: u64,
        etag: String,
    ) -> PyResult<Call> {
        let (holdings, places) = self.place_one(memory, Access::Write)?;
        self.submit(py, object.subject(), terms, holdings, move |client| {
            object.get_into(client, &places, offset, &etag)
        })
    }

    fn head(&self, py: Python<'_>, terms: Terms, object: Object) -> PyResult<Call> {
        self.ask(py, object.subject(), terms, move |client| {
            let report = client.head(&object.bucket, &object.key)?;
            Ok(finisher((report.object_bytes, report.etag)))
        })
    }

    fn delete(&self, py: Python<'_>, terms: Terms, object: Object) -> PyResult<Call> {
        self.ask(py, object.subject(), terms, move |client| {
            client.delete(&object.bucket, &object.key).map(nothing)
        })
    }

    fn copy(&self, py: Python<'_>, terms: Terms, source: Object, object: Object) -> PyResult<Call> {
        self.ask(py, source.subject(), terms, move |client| {
            let copied = client.copy(&source.bucket, &source.key, &object.bucket, &object.key);
            copied.map(nothing)
        })
    }

    fn exists_many(&self, py: Python<'_>, terms: Terms, batch: Batch) -> PyResult<Call> {
        self.ask(py, batch.subject(), terms, move |client| batch.exists(client))
    }

    fn delete_many(&self, py: Python<'_>, terms: Terms, batch: Batch) -> PyResult<Call> {
        self.ask(py, batch.subject(), terms, move |client| batch.delete(client))
    }

    fn put_many(&self, py: Python<'_>, terms: Terms, batch: Batch, memories: &Bound<'_, PyAny>) -> PyResult<Call> {
        let (holdings, places) = self.place_each(&batch, memories, Access::Read)?;
        self.submit(py, batch.subject(), terms, holdings, move |client| {
            batch.put(client, &places)
        })
    }

    fn get_many(
        &self,
        py: Python<'_>,
        terms: Terms,
        batch: Batch,
        memories: &Bound<'_, PyAny>,
        offsets: Option<Bound<'_, PyList>>,
        etags: Option<Bound<'_, PyList>>,
        is_exact: bool,
    ) -> PyResult<Call> {
        if let Some(offsets) = &offsets {
            batch.require_one_each(py, "offsets", offsets.len())?;
        }
        if let Some(etags) = &etags {
            batch.require_one_each(py, "etags", etags.len())?;
        }
        let ranges = Ranges {
            offsets: offsets.map_or(Ok(Vec::new()), |offsets| offsets.extract())?,
            etags: etags.map_or(Ok(Vec::new()), |etags| etags.extract())?,
            is_exact,
        };
        let (holdings, places) = self.place_each(&batch, memories, Access::Write)?;
        self.submit(py, batch.subject(), terms, holdings, move |client| {
            batch.get(client, &places, &ranges)
        })
    }

    fn create_bucket(&self, py: Python<'_>, terms: Terms, bucket: String) -> PyResult<Call> {
        self.ask(py, Subject::bucket(&bucket), terms, move |client| {
            client.create_bucket(&bucket).map(nothing)
        })
    }

    fn delete_bucket(&self, py: Python<'_>, terms: Terms, bucket: String) -> PyResult<Call> {
        self.ask(py, Subject::bucket(&bucket), terms, move |client| {
            client.delete_bucket(&bucket).map(nothing)
        })
    }

    fn list_buckets(&self, py: Python<'_>, terms: Terms) -> PyResult<Call> {
        self.ask(py, Subject::default(), terms, |client| {
            client.list_buckets().map(finisher)
        })
    }

    fn list_page(
        &self,
        py: Python<'_>,
        terms: Terms,
        bucket: String,
        prefix: String,
        delimiter: String,
        continuation: Option<String>,
    ) -> PyResult<Call> {
        let mut listing = Listing::default();
        listing.prefix = prefix;
        listing.delimiter = delimiter;
        listing.continuation = continuation;
        self.ask(py, Subject::bucket(&bucket), terms, move |client| {
            objects::list(client, &bucket, &listing)
        })
    }

    fn begin_upload(&self, py: Python<'_>, terms: Terms, object: Object) -> PyResult<Call> {
        self.ask(py, object.subject(), terms, move |client| {
            let Object { bucket, key } = object;
            let upload = Arc::new(Mutex::new(StreamedUpload::begin(client, bucket.clone(), key.clone())?));
            Ok(finisher(Upload { bucket, key, upload }))
        })
    }

    fn add_part(&self, py: Python<'_>, terms: Terms, upload: &Upload, part: &Bound<'_, PyAny>) -> PyResult<Call> {
        let (holdings, places) = self.place_one(part, Access::Read)?;
        let subject = Subject::object(&upload.bucket, &upload.key);
        let upload = upload.upload.clone();
        self.submit(py, subject, terms, holdings, move |client| {
            let memory = places.adopt(client)?;
            upload.lock().unwrap().add(client, memory.pieces(0)).map(nothing)
        })
    }

    fn end_upload(&self, py: Python<'_>, terms: Terms, upload: &Upload, completes: bool) -> PyResult<Call> {
        let subject = Subject::object(&upload.bucket, &upload.key);
        let upload = upload.upload.clone();
        self.ask(py, subject, terms, move |client| {
            let upload = upload.lock().unwrap();
            let ended = if completes {
                upload.complete(client)
            } else {
                upload.abort(client)
            };
            ended.map(nothing)
        })
    }
}
