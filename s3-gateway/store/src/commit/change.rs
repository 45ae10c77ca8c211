//! The changes that a store commits, as data. Making one checks its sizes; whether it can be made to the index is
//! decided later, by the committer.

use super::precondition::Precondition;
use crate::error::{Error, require_within};
use crate::format::Head;
use crate::index::{Bucket, Object, Part, Upload};
use crate::limits::{ATTRIBUTE_BYTES_MAX, KEY_BYTES_MAX, OBJECT_BYTES_MAX, PARTS_MAX};
use crate::slice::{Slice, Work};
use crate::space::Content;

/// What is stored beside content. The store does not interpret it.
#[derive(Clone, Copy)]
pub struct Description<'a> {
    pub time_ms: u64,
    pub attributes: &'a [u8],
}

impl Description<'_> {
    /// The head of an entry with this description.
    fn head(self, index_key: &[u8]) -> Result<Head, Error> {
        require_attributes_fit(self.attributes)?;
        Ok(Head::new(index_key, self.time_ms, self.attributes))
    }
}

fn require_key_fits(key: &str) -> Result<(), Error> {
    require_within("bytes in a key", key.len() as u64, KEY_BYTES_MAX as u64)
}

fn require_attributes_fit(attributes: &[u8]) -> Result<(), Error> {
    require_within("bytes of metadata", attributes.len() as u64, ATTRIBUTE_BYTES_MAX as u64)
}

/// One change to a store, which happens whole or not at all.
///
/// Only the functions below make changes, so each is within the store's limits. A change cannot be cloned, since its
/// content may be stored under one key only.
pub enum Change {
    /// Makes a bucket, unless one has its name.
    #[non_exhaustive]
    CreateBucket { bucket: Bucket, empty: Content },
    /// Replaces a bucket's attributes, unless they have changed since `old`.
    #[non_exhaustive]
    DescribeBucket { old: Bucket, new: Bucket },
    /// Deletes a bucket that has no objects. Its unfinished uploads go with it.
    #[non_exhaustive]
    DeleteBucket { bucket: Bucket },
    /// Stores an object, in the place of any that its key has.
    #[non_exhaustive]
    PutObject {
        bucket: Bucket,
        object: Object,
        precondition: Option<Precondition>,
    },
    /// Gives an object a new description and keeps its content, unless the object has changed since `old`.
    #[non_exhaustive]
    DescribeObject { old: Head, new: Head },
    /// Deletes an object. It succeeds also if there is none.
    #[non_exhaustive]
    DeleteObject {
        bucket: Bucket,
        index_key: Vec<u8>,
        precondition: Option<Precondition>,
    },
    /// Begins a multipart upload.
    #[non_exhaustive]
    CreateUpload {
        bucket: Bucket,
        upload: Upload,
        empty: Content,
    },
    /// Stores a part, in the place of any that has its number.
    #[non_exhaustive]
    PutPart { upload: Upload, part: Part },
    /// Joins parts into an object and ends their upload, unless one of them has been uploaded again.
    #[non_exhaustive]
    CompleteUpload {
        upload: Upload,
        parts: Vec<Head>,
        object: Head,
        precondition: Option<Precondition>,
    },
    /// Ends an upload, and deletes its parts.
    #[non_exhaustive]
    AbortUpload { upload: Upload },
}

impl Change {
    /// A change that stores an object. `content` comes fresh from a [`Writer`](crate::Writer).
    pub fn put_object(
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        content: Content,
        precondition: Option<Precondition>,
    ) -> Result<Self, Error> {
        require_key_fits(key)?;
        let head = description.head(&bucket.object_key(key))?;
        Ok(Self::PutObject {
            bucket: bucket.clone(),
            object: Object { head, content },
            precondition,
        })
    }

    /// A change that deletes whichever object a key has.
    pub fn delete_object(bucket: &Bucket, key: &str, precondition: Option<Precondition>) -> Self {
        Self::DeleteObject {
            bucket: bucket.clone(),
            index_key: bucket.object_key(key),
            precondition,
        }
    }

    /// A change that gives this version of an object a new description.
    pub fn describe_object(object: &Object, description: Description<'_>) -> Result<Self, Error> {
        Ok(Self::DescribeObject {
            old: object.head.clone(),
            new: description.head(object.head.key())?,
        })
    }

    /// A change that stores a part. `content` comes fresh from a [`Writer`](crate::Writer).
    pub fn put_part(
        upload: &Upload,
        number: u16,
        description: Description<'_>,
        content: Content,
    ) -> Result<Self, Error> {
        require_within("part numbers", number.into(), PARTS_MAX.into())?;
        let head = description.head(&upload.part_key(number))?;
        Ok(Self::PutPart {
            upload: upload.clone(),
            part: Part { head, content },
        })
    }

    /// A change that joins parts of an upload, given in ascending order. It yields, since they may be thousands.
    pub async fn complete_upload(
        upload: &Upload,
        parts: &[Part],
        description: Description<'_>,
        precondition: Option<Precondition>,
    ) -> Result<Self, Error> {
        let part_prefix = upload.part_prefix();
        let mut heads: Vec<Head> = Vec::with_capacity(parts.len());
        let mut object_bytes = 0;
        let mut slice = Slice::default();
        for part in parts {
            assert!(part.head.key().starts_with(&part_prefix), "a part is of another upload");
            assert!(heads.last() < Some(&part.head), "the parts are out of order");
            heads.push(part.head.clone());
            object_bytes += part.content.bytes();
            slice.spend(Work::VISIT.times(2)).await;
        }
        require_within("bytes in an object", object_bytes, OBJECT_BYTES_MAX)?;
        Ok(Self::CompleteUpload {
            upload: upload.clone(),
            parts: heads,
            object: description.head(&upload.object_key())?,
            precondition,
        })
    }

    /// A change that ends an upload without making its object.
    pub fn abort_upload(upload: &Upload) -> Self {
        Self::AbortUpload { upload: upload.clone() }
    }

    /// A change that gives this version of a bucket new attributes.
    pub fn describe_bucket(bucket: &Bucket, attributes: &[u8]) -> Result<Self, Error> {
        require_attributes_fit(attributes)?;
        Ok(Self::DescribeBucket {
            old: bucket.clone(),
            new: Bucket::new(bucket.name(), bucket.id(), bucket.created_ms(), attributes),
        })
    }

    /// A change that deletes a bucket, with its unfinished uploads.
    pub fn delete_bucket(bucket: &Bucket) -> Self {
        Self::DeleteBucket { bucket: bucket.clone() }
    }

    /// A change that makes a bucket, and that bucket. Only the store has the id and the empty content for it.
    pub(crate) fn create_bucket(
        name: &str,
        id: u64,
        description: Description<'_>,
        empty: Content,
    ) -> Result<(Self, Bucket), Error> {
        require_key_fits(name)?;
        require_attributes_fit(description.attributes)?;
        let bucket = Bucket::new(name, id, description.time_ms, description.attributes);
        let change = Self::CreateBucket {
            bucket: bucket.clone(),
            empty,
        };
        Ok((change, bucket))
    }

    /// A change that begins an upload, and that upload. Only the store has the id and the empty content for it.
    pub(crate) fn create_upload(
        bucket: &Bucket,
        key: &str,
        id: u64,
        description: Description<'_>,
        empty: Content,
    ) -> Result<(Self, Upload), Error> {
        require_key_fits(key)?;
        let head = description.head(&bucket.upload_key(key, id))?;
        let upload = Upload { head };
        let change = Self::CreateUpload {
            bucket: bucket.clone(),
            upload: upload.clone(),
            empty,
        };
        Ok((change, upload))
    }

    /// The content that a writer has made for this change, if the change stores any.
    pub(super) fn written_content(&self) -> Option<&Content> {
        match self {
            Self::PutObject { object, .. } => Some(&object.content),
            Self::PutPart { part, .. } => Some(&part.content),
            _ => None,
        }
    }
}
