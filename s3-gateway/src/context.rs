//! The state that requests run against: the gateway's, the thread's, and their own.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use kantele_runtime::{BufferPool, Device, PerThread, Remote};
use kantele_store::{Bucket, Error as StoreError, LocalStore, Object, Snapshot, Store};

use crate::budget::Budget;
use crate::config::{Access, Options};
use crate::http::Connection;
use crate::protocol::auth::{User, Users};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::transport::body::{Collected, Expected, RequestBody};

/// Replaced whole on every change, so that a request sees one version.
#[derive(Clone, Default)]
pub struct Settings {
    pub options: Options,
    pub users: Users,
    pub access_log: Option<Arc<crate::access_log::AccessLog>>,
    /// Why requests find no store, if that is not the operator's doing.
    pub store_outage: Option<String>,
}

impl Settings {
    pub fn idle_timeout(&self) -> Duration {
        Duration::from_secs(self.options.idle_timeout_seconds.into())
    }
}

pub struct Shared<D: Device> {
    pub settings: RwLock<Arc<Settings>>,
    pub budget: Arc<Budget>,
    pub strangers: crate::http::Strangers,
    pub workers: Vec<Remote>,
    pub shards: PerThread<Shard<D>>,
    pub rdma: kantele_rdma::Engine,
    pub next_request_id: AtomicU64,
}

impl<D: Device> Shared<D> {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().unwrap().clone()
    }

    /// Runs work on the store that is open, which must see to it that the work has stopped before the store closes.
    pub fn start_chore(self: &Arc<Self>, work: impl AsyncFnOnce(LocalStore<D>) + Send + 'static) {
        let shared = self.clone();
        // The last worker is the least likely to be the one that commits.
        drop(self.workers[self.workers.len() - 1].run(async move || {
            let local = shared.shards.get().and_then(|shard| shard.store.borrow().clone());
            work(local.expect("the store stays open until its chores have stopped")).await;
        }));
    }

    /// Runs on every worker that has a shard, all at once.
    pub async fn on_each_shard<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Rc<Shard<D>>) -> F + Clone + Send + 'static,
    ) -> Vec<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let run = |worker: &Remote| {
            let (shared, work) = (self.clone(), work.clone());
            worker.run(move || futures_util::future::OptionFuture::from(shared.shards.get().map(work)))
        };
        futures_util::future::join_all(self.workers.iter().map(run))
            .await
            .into_iter()
            .flatten()
            .collect()
    }
}

/// What belongs to one worker thread.
pub struct Shard<D: Device> {
    pub pool: BufferPool,
    pub store: RefCell<Option<LocalStore<D>>>,
    pub rdma: kantele_rdma::Shard,
    pub stats: RefCell<crate::Stats>,
}

/// One authenticated request.
pub struct Context<'a, D: Device> {
    pub request: &'a Request,
    pub body: RequestBody<'a>,
    pub user: Arc<User>,
    pub settings: Arc<Settings>,
    pub local: LocalStore<D>,
    pub shard: &'a Shard<D>,
    pub budget: &'a Arc<Budget>,
    pub connection: &'a Rc<Connection>,
}

impl<D: Device> Context<'_, D> {
    pub fn store(&self) -> &Store<D> {
        self.local.store()
    }

    pub fn access_to(&self, bucket: &Bucket) -> Result<(Option<Access>, String)> {
        let owner = Metadata::decode(bucket.attributes())?.owner;
        Ok((
            self.settings.users.access(self.user.name(), bucket.name(), &owner),
            owner,
        ))
    }

    fn authorise(&self, snapshot: &Snapshot, name: &str, needed: Access, owner_header: &str) -> Result<Bucket> {
        let bucket = snapshot.bucket(name).ok_or(StoreError::NoSuchBucket)?;
        let (access, owner) = self.access_to(&bucket)?;
        let allowed = access >= Some(needed)
            && self
                .request
                .header(owner_header)
                .is_none_or(|expected| expected == owner);
        if allowed {
            Ok(bucket)
        } else {
            Code::AccessDenied.fail("Access Denied: the bucket is another's, and no grant allows this")
        }
    }

    /// The request's bucket, if the user has this access to it.
    pub fn bucket_in(&self, snapshot: &Snapshot, needed: Access) -> Result<Bucket> {
        self.authorise(snapshot, &self.request.bucket, needed, "x-amz-expected-bucket-owner")
    }

    pub fn bucket(&self, needed: Access) -> Result<Bucket> {
        self.bucket_in(&self.store().snapshot(), needed)
    }

    pub fn object(&self, needed: Access) -> Result<(Object, Metadata)> {
        let snapshot = self.store().snapshot();
        find_object(&snapshot, &self.bucket_in(&snapshot, needed)?, &self.request.key)
    }

    pub fn source_object(&self, bucket: &str, key: &str) -> Result<(Object, Metadata)> {
        let snapshot = self.store().snapshot();
        find_object(
            &snapshot,
            &self.authorise(&snapshot, bucket, Access::Read, "x-amz-source-expected-bucket-owner")?,
            key,
        )
    }

    pub async fn document(&mut self) -> Result<Collected> {
        self.body.document(Expected::of(self.request)?, self.budget).await
    }
}

fn find_object(snapshot: &Snapshot, bucket: &Bucket, key: &str) -> Result<(Object, Metadata)> {
    let object = snapshot.object(bucket, key).ok_or_else(S3Error::no_such_key)?;
    Metadata::decode(object.attributes()).map(|metadata| (object, metadata))
}
