//! Authorisation: the one place that decides what a user may do.
//!
//! A handler gets its bucket, object, upload or copy source from here, so it cannot forget a check.
//!
//! Invariants:
//! - An [`AuthorisedBucket`] is made only by `authorise_bucket`.
//! - Everything that [`authorise`] finds comes from one snapshot, which it lets go before it returns.

use std::ops::Deref;
use std::sync::Arc;

use kantele_runtime::Device;
use kantele_store::{Bucket, Error as StoreError, Object, Snapshot, Store, Upload, Use};

use super::directory::{BucketFacts, Directory};
use super::operation::{ForUser, Needs, OnBucket, OnObject, OnUpload};
use super::rules::unsupported;
use super::rules::uploads::UploadId;
use crate::cluster::View;
use crate::cluster::records::BucketRecord;
use crate::context::{Context, Errand};
use crate::protocol::auth::Access;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::{self, Request};

/// In these headers a client can insist on who owns the request's bucket, and the bucket of a copy's source.
const EXPECTED_OWNER: &str = "x-amz-expected-bucket-owner";
const EXPECTED_SOURCE_OWNER: &str = "x-amz-source-expected-bucket-owner";

/// An operation that has been allowed, with what it is on. There is a variant for each of [`Needs`].
pub enum Authorised<'a> {
    User(ForUser),
    /// A CreateBucket that may not create anything, of a bucket that exists.
    ExistingBucket,
    Bucket(OnBucket<'a>, AuthorisedBucket),
    Object(OnObject, AuthorisedBucket, Object),
    Upload(OnUpload, AuthorisedBucket, Upload),
    CopyToObject(AuthorisedBucket, CopySource),
    CopyToPart(Upload, CopySource),
}

/// A bucket to which the request's user has the access that the operation needs.
pub struct AuthorisedBucket {
    bucket: Bucket,
    owner: String,
    needed: Access,
}

/// The object that a copy reads, which the request's user may read.
pub enum CopySource {
    Here {
        object: Object,
        /// Whether the source has the bucket and the key that the copy goes to.
        is_destination: bool,
    },
    /// The key belongs to another shard, and may have no object.
    Elsewhere { bucket: Arc<BucketRecord>, key: String },
}

pub fn authorise<'a, D: Device>(context: &Context<'_, D>, needs: Needs<'a>) -> Result<Authorised<'a>> {
    let request = context.request;
    let snapshot = context.store().snapshot();
    let own_bucket = |needed| authorise_own_bucket(context, &snapshot, needed);
    match needs {
        Needs::User(ForUser::CreateBucket) if !may_create(context, context.store())? => Ok(Authorised::ExistingBucket),
        Needs::User(handler) => Ok(Authorised::User(handler)),
        Needs::Bucket(needed, handler) => Ok(Authorised::Bucket(handler, own_bucket(needed)?)),
        Needs::Object(needed, handler) => {
            let bucket = own_bucket(needed)?;
            let object = bucket.use_object(context, &snapshot, &request.key, handler.purpose())?;
            Ok(Authorised::Object(handler, bucket, object))
        }
        Needs::Upload(needed, handler) => {
            let bucket = own_bucket(needed)?;
            let upload = bucket.find_upload(&snapshot, request)?;
            Ok(Authorised::Upload(handler, bucket, upload))
        }
        Needs::CopyToObject => {
            let bucket = own_bucket(Access::Write)?;
            let source = authorise_source(context, &snapshot)?;
            Ok(Authorised::CopyToObject(bucket, source))
        }
        Needs::CopyToPart => {
            let upload = own_bucket(Access::Write)?.find_upload(&snapshot, request)?;
            let source = authorise_source(context, &snapshot)?;
            Ok(Authorised::CopyToPart(upload, source))
        }
    }
}

/// Whether the user may create the request's bucket. For one who may not, it fails unless the bucket exists: clients
/// create their bucket before they use it, so such a bucket gets its usual answer.
pub fn may_create(errand: &Errand<'_>, buckets: &impl Directory) -> Result<bool> {
    let may_create = errand.user.may_create_buckets();
    if !may_create && buckets.find(&errand.request.bucket).is_none() {
        return Code::AccessDenied.fail("Access Denied: this user may not create buckets");
    }
    Ok(may_create)
}

/// Whether the request's bucket exists, and the user has this access to it.
pub fn user_may(errand: &Errand<'_>, buckets: &impl Directory, needed: Access) -> bool {
    let name = &errand.request.bucket;
    let owner = buckets.find(name).and_then(|bucket| bucket.owner().ok());
    owner.is_some_and(|owner| require_access(errand, name, &owner, needed, EXPECTED_OWNER).is_ok())
}

/// Whether the user owns a bucket or has a grant on it, and so may learn that it exists.
pub fn user_sees(errand: &Errand<'_>, bucket: &impl BucketFacts) -> Result<bool> {
    Ok(granted(errand, bucket.name(), &bucket.owner()?).is_some())
}

/// Whether a bucket has this name, and the user may learn that.
pub fn user_sees_name(errand: &Errand<'_>, buckets: &impl Directory, name: &str) -> bool {
    let bucket = buckets.find(name);
    bucket.is_some_and(|bucket| user_sees(errand, &bucket).unwrap_or(false))
}

fn granted(errand: &Errand<'_>, bucket: &str, owner: &str) -> Option<Access> {
    errand.settings.users.access(errand.user.name(), bucket, owner)
}

fn require_access(errand: &Errand<'_>, bucket: &str, owner: &str, needed: Access, owner_header: &str) -> Result<()> {
    let has_access = granted(errand, bucket, owner).is_some_and(|access| access >= needed);
    let expected_owner = errand.request.header(owner_header);
    let owner_is_expected = expected_owner.is_none_or(|expected| expected == owner);
    if !has_access || !owner_is_expected {
        return Code::AccessDenied.fail("Access Denied: the bucket is another's, and no grant allows this");
    }
    Ok(())
}

/// A target without a lease may have missed the removal of a key or a grant. Only caches go on regardless.
fn require_current_grants(view: &View, bucket: &BucketRecord) -> Result<()> {
    if !bucket.is_cache {
        view.require_current()?;
    }
    Ok(())
}

/// Finds a cluster's bucket for a request that no shard is going to authorise.
pub fn authorise_in_catalog<'a>(
    errand: &Errand<'_>,
    view: &'a View,
    name: &str,
    needed: Access,
) -> Result<&'a Arc<BucketRecord>> {
    let bucket = view.bucket(name)?;
    require_current_grants(view, bucket)?;
    require_access(errand, name, &bucket.owner, needed, EXPECTED_OWNER)?;
    Ok(bucket)
}

fn authorise_own_bucket<D: Device>(
    context: &Context<'_, D>,
    snapshot: &Snapshot,
    needed: Access,
) -> Result<AuthorisedBucket> {
    authorise_bucket(context, snapshot, &context.request.bucket, needed, EXPECTED_OWNER)
}

fn authorise_bucket<D: Device>(
    context: &Context<'_, D>,
    snapshot: &Snapshot,
    name: &str,
    needed: Access,
    owner_header: &str,
) -> Result<AuthorisedBucket> {
    let bucket = match context.visit {
        None => snapshot.bucket(name).ok_or(StoreError::NoSuchBucket)?,
        Some(visit) => {
            let record = visit.neighbours.view.bucket(name)?;
            visit.shard.part_of(snapshot, name, record.created_ms)?
        }
    };
    let owner = bucket.owner()?;
    require_access(context, name, &owner, needed, owner_header)?;
    Ok(AuthorisedBucket { bucket, owner, needed })
}

fn authorise_source<D: Device>(context: &Context<'_, D>, snapshot: &Snapshot) -> Result<CopySource> {
    let request = context.request;
    let path = source_path(request)?;
    let (bucket_name, key) = match path.strip_prefix('/').unwrap_or(&path).split_once('/') {
        Some((bucket_name, key)) if !bucket_name.is_empty() && !key.is_empty() => (bucket_name, key),
        _ => return Code::InvalidArgument.fail("x-amz-copy-source must name a bucket and a key"),
    };
    let about_source = |error: S3Error| error.about(bucket_name, key);
    let is_destination = bucket_name == request.bucket && key == request.key;
    if let Some(visit) = context.visit {
        let bucket = visit.neighbours.view.bucket(bucket_name).map_err(about_source)?;
        require_current_grants(visit.neighbours.view, bucket)?;
        if !is_destination && !visit.is_home_of(bucket, key) {
            require_access(context, bucket_name, &bucket.owner, Access::Read, EXPECTED_SOURCE_OWNER)?;
            return Ok(CopySource::Elsewhere {
                bucket: bucket.clone(),
                key: key.into(),
            });
        }
    }
    let bucket =
        authorise_bucket(context, snapshot, bucket_name, Access::Read, EXPECTED_SOURCE_OWNER).map_err(about_source)?;
    let object = bucket.use_object(context, snapshot, key, Use::Load);
    Ok(CopySource::Here {
        object: object.map_err(about_source)?,
        is_destination,
    })
}

/// The decoded path in `x-amz-copy-source`, without the version that may follow it.
fn source_path(request: &Request) -> Result<String> {
    let mut path = request.header("x-amz-copy-source").unwrap_or_default();
    if let Some((before, version)) = path.split_once("?versionId=") {
        unsupported::check_version(Some(version))?;
        path = before;
    }
    request::decode(path)
}

impl AuthorisedBucket {
    /// The name of the user who created the bucket.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// The request's bucket as it is now, authorised anew. Its attributes may have changed.
    pub fn refreshed<D: Device>(&self, context: &Context<'_, D>) -> Result<Self> {
        authorise_own_bucket(context, &context.store().snapshot(), self.needed)
    }

    /// The object that the request's key has now.
    pub fn current_object<D: Device>(&self, context: &Context<'_, D>) -> Result<Object> {
        let object = context.store().snapshot().object(&self.bucket, &context.request.key);
        object.ok_or_else(S3Error::no_such_key)
    }

    /// The upload that the request names, if it still exists.
    pub fn current_upload<D: Device>(&self, context: &Context<'_, D>) -> Result<Upload> {
        self.find_upload(&context.store().snapshot(), context.request)
    }

    /// The bucket's objects as they are now, for a request whose body has been waited for since it was authorised.
    pub async fn view<'a, D: Device>(&'a self, context: &'a Context<'_, D>) -> Result<BucketView<'a, D>> {
        let store = context.store();
        store.lease().confirm().await?;
        Ok(BucketView {
            store,
            bucket: &self.bucket,
            snapshot: store.snapshot(),
        })
    }

    /// Finds an object that a client asks for. A cache takes note of that.
    fn use_object<D: Device>(
        &self,
        context: &Context<'_, D>,
        snapshot: &Snapshot,
        key: &str,
        purpose: Use,
    ) -> Result<Object> {
        let object = context.store().use_object(snapshot, &self.bucket, key, purpose);
        object.ok_or_else(S3Error::no_such_key)
    }

    fn find_upload(&self, snapshot: &Snapshot, request: &Request) -> Result<Upload> {
        let UploadId(id) = UploadId::of(request).ok_or(StoreError::NoSuchUpload)?;
        let upload = snapshot.upload(&self.bucket, &request.key, id);
        Ok(upload.ok_or(StoreError::NoSuchUpload)?)
    }
}

/// One version of a bucket's objects. It pins all that is deleted meanwhile, so its holder may yield, but not wait.
pub struct BucketView<'a, D> {
    store: &'a Store<D>,
    bucket: &'a Bucket,
    snapshot: Snapshot,
}

impl<D: Device> BucketView<'_, D> {
    /// Finds a few dozen objects that a client asks for. A cache takes note of that.
    pub fn use_objects(&self, keys: &[&str], purpose: Use) -> Vec<Option<Object>> {
        self.store.use_objects(&self.snapshot, self.bucket, keys, purpose)
    }
}

impl Deref for AuthorisedBucket {
    type Target = Bucket;

    fn deref(&self) -> &Bucket {
        &self.bucket
    }
}
