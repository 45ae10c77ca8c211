//! What one authenticated request runs against.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::Device;
use kantele_store::{Destination, Error as StoreError, LocalStore, Store, Writer};

use crate::budget::{Budget, Charge, Client};
use crate::cluster::quota::{Arrival, Holding};
use crate::cluster::records::BucketRecord;
use crate::cluster::{Neighbours, OpenShard};
use crate::http::Connection;
use crate::protocol::auth::User;
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::state::{Settings, Worker};
use crate::stats::WindowUse;

/// A request whose signature has been checked, and its surroundings. What it may do is decided apart from this.
pub struct Errand<'a> {
    pub request: &'a Request,
    /// The user who signed the request.
    pub user: &'a User,
    /// The settings as they were when the request began.
    pub settings: &'a Settings,
    pub connection: &'a Rc<Connection>,
    /// Where the client is, also if another target has forwarded its request.
    pub address: IpAddr,
}

impl Errand<'_> {
    pub fn budget(&self) -> &Arc<Budget> {
        self.connection.budget()
    }

    /// Reserves memory from this client's share of the budget, and waits for it if need be.
    pub async fn reserve(&self, bytes: usize) -> Result<Charge> {
        Ok(self.budget().reserve(self.client(), bytes).await?)
    }

    /// Whose share of the budget this request counts against.
    pub fn client(&self) -> Client {
        Client {
            user: self.user.name().into(),
            address: self.address,
        }
    }
}

/// An errand to one store.
pub struct Context<'a, D: Device> {
    pub errand: Errand<'a>,
    /// This thread's way to the data of the store.
    pub local: LocalStore<D>,
    pub worker: &'a Worker<D>,
    /// Where the request's source or sink notes what the statistics are to say.
    pub window_use: &'a Cell<WindowUse>,
    /// Present if the store is a shard.
    pub visit: Option<&'a Visit<'a>>,
}

/// What a request to a shard knows of its cluster.
pub struct Visit<'a> {
    pub neighbours: Neighbours<'a>,
    pub shard: &'a OpenShard,
    /// The request's bucket.
    pub bucket: &'a BucketRecord,
    /// What the request has made room for.
    pub arrivals: RefCell<Vec<Arrival>>,
}

impl Visit<'_> {
    /// Whether this shard is the one that has a bucket's key.
    pub fn is_home_of(&self, bucket: &BucketRecord, key: &str) -> bool {
        let home = self.neighbours.view.home(bucket, key);
        home.is_ok_and(|home| home == self.shard.name)
    }
}

impl<'a, D: Device> Deref for Context<'a, D> {
    type Target = Errand<'a>;

    fn deref(&self) -> &Errand<'a> {
        &self.errand
    }
}

impl<D: Device> Context<'_, D> {
    pub fn store(&self) -> &Store<D> {
        self.local.store()
    }

    /// The quota of the request's bucket, if this store has only a share of that.
    pub fn shared_quota_bytes(&self) -> Option<u64> {
        let bucket = self.visit?.bucket;
        bucket.shares_quota().then_some(bucket.quota_bytes)
    }

    /// Gets this store a large enough share of the quota for so many more bytes, if there is one to be had.
    pub async fn make_room(&self, bytes: u64) -> Result<(), StoreError> {
        let Some(visit) = self.visit.filter(|visit| visit.bucket.shares_quota()) else {
            return Ok(());
        };
        let name = &visit.bucket.name;
        let bucket = self.store().snapshot().bucket(name).ok_or(StoreError::NoSuchBucket)?;
        let holding = Holding {
            share: visit.shard.share_of(name),
            store: self.store(),
            bucket: &bucket,
        };
        let making = holding.make_room(visit.neighbours, &visit.shard.name, visit.bucket, bytes);
        let arrival = Box::pin(making).await?;
        visit.arrivals.borrow_mut().push(arrival);
        Ok(())
    }

    /// Begins to write so many bytes, unless the destination's bucket has no room for them.
    pub async fn writer_for(&self, destination: &Destination, bytes: u64) -> Result<Writer<D>, StoreError> {
        self.make_room(bytes).await?;
        self.local.writer_for(destination, bytes).await
    }
}
