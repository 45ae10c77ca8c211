//! What a request asks for, as a value: the operation's name, the access that it needs, and its handler.

use kantele_store::Use;

use crate::protocol::auth::Access;

pub struct Operation<'a> {
    /// The name under which the request is counted and logged.
    pub name: &'static str,
    pub needs: Needs<'a>,
}

/// What has to be allowed, and to exist, before a handler runs. Each variant names the handler that then gets it.
#[derive(Clone, Copy)]
pub enum Needs<'a> {
    /// A valid signature, by any user.
    User(ForUser),
    /// This access to the request's bucket.
    Bucket(Access, OnBucket<'a>),
    /// This access to the request's bucket, and the object with the request's key.
    Object(Access, OnObject),
    /// This access to the request's bucket, and the multipart upload that the request names.
    Upload(Access, OnUpload),
    /// Write access to the request's bucket, read access to the source's bucket, and the source.
    CopyToObject,
    /// The same as [`Needs::CopyToObject`], and the multipart upload that the request names.
    CopyToPart,
}

#[derive(Clone, Copy)]
pub enum ForUser {
    ListBuckets,
    CreateBucket,
    DescribeTransports,
}

#[derive(Clone, Copy)]
pub enum OnBucket<'a> {
    Head,
    Delete,
    GetLocation,
    GetTags,
    PutTags,
    DeleteTags,
    GetLifecycle,
    PutLifecycle,
    DeleteLifecycle,
    ListObjects,
    ListVersions,
    ListUploads,
    PutObject,
    /// Its source is in the same bucket, and is looked up anew if it changes meanwhile.
    RenameObject,
    DeleteObject,
    DeleteObjects,
    Batch(kantele_batch::Kind),
    PutObjectTags,
    DeleteObjectTags,
    CreateUpload,
    /// It does not need the upload, since a completion that is repeated finds none.
    CompleteUpload,
    GetAcl,
    PutAcl,
    /// Any request about the subresource with this name, which belongs to a feature that Kantele lacks.
    AbsentFeature(&'a str),
}

#[derive(Clone, Copy)]
pub enum OnObject {
    Get,
    Head,
    GetAttributes,
    GetTags,
}

impl OnObject {
    /// What the operation counts as in a cache.
    pub fn purpose(self) -> Use {
        match self {
            Self::Get => Use::Load,
            Self::Head | Self::GetAttributes | Self::GetTags => Use::Lookup,
        }
    }
}

#[derive(Clone, Copy)]
pub enum OnUpload {
    PutPart,
    ListParts,
    Abort,
}
