//! The state that requests run against: the gateway's, the thread's, and their own.

use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::Device;
use kantele_store::{Bucket, Error as StoreError, LocalStore, Object, Snapshot, Store};

use crate::budget::Budget;
use crate::config::Access;
use crate::http::Connection;
use crate::protocol::auth::User;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::transport::body::{Collected, Expected, RequestBody};

pub use crate::state::{GatewayState as Shared, Settings, Shard};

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
