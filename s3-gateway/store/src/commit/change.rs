//! The changes that a store commits, as data. Making one checks its sizes; whether it can be made to the index is
//! decided later, by the committer.

use super::precondition::Precondition;
use crate::error::{Error, require_within};
use crate::format::{BlobFields, Features, HeadBuf, SettingsFields};
use crate::index::{Bucket, Entry, Handle, Object, Part, Settings, Upload};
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
    fn head(self, index_key: &[u8]) -> Result<HeadBuf, Error> {
        require_attributes_fit(self.attributes)?;
        Ok(HeadBuf::new(index_key, self.time_ms, self.attributes))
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
/// Only the functions below make changes, so each is within the store's limits. A change cannot be cloned, since fresh
/// content may be stored only once. Keys share a content by [`Change::LinkObject`] alone.
pub enum Change {
    /// Makes a bucket, unless one has its name.
    #[non_exhaustive]
    CreateBucket { bucket: Bucket },
    /// Replaces a bucket's attributes, unless they have changed since `old`.
    #[non_exhaustive]
    DescribeBucket { old: Bucket, new: Bucket },
    /// Replaces a bucket's settings, unless they have changed since `old`. The default settings need no entry.
    #[non_exhaustive]
    ConfigureBucket {
        bucket: Bucket,
        old: Settings,
        new: Settings,
    },
    /// Deletes a bucket that has no objects. Its unfinished uploads and its settings go with it.
    #[non_exhaustive]
    DeleteBucket { bucket: Bucket },
    /// Stores an object, in the place of any that its key has.
    #[non_exhaustive]
    PutObject {
        bucket: Bucket,
        head: HeadBuf,
        content: Content,
        precondition: Option<Precondition>,
    },
    /// Gives an object a new description and keeps its content, unless the object has changed since `old`.
    #[non_exhaustive]
    DescribeObject { old: Entry, new: HeadBuf },
    /// Gives another key the content of an object, unless that object has changed since `source`. No data moves.
    #[non_exhaustive]
    LinkObject {
        bucket: Bucket,
        source: Entry,
        /// Whether the source keeps the content too. If not, it is in the same bucket, and is deleted.
        is_copy: bool,
        head: HeadBuf,
        precondition: Option<Precondition>,
    },
    /// Deletes one version of an object, unless it or its bucket's settings have changed.
    #[non_exhaustive]
    ExpireObject { object: Entry, settings: Settings },
    /// Does to a cache what storing an object and evicting it at once would.
    #[non_exhaustive]
    EvictOnArrival {
        bucket: Bucket,
        index_key: Vec<u8>,
        precondition: Option<Precondition>,
    },
    /// Evicts cached objects until so many bytes of room have been given up. The committer counts them down.
    #[non_exhaustive]
    Evict { bytes: u64, has_evicted: bool },
    /// Deletes an object. It succeeds also if there is none.
    #[non_exhaustive]
    DeleteObject {
        bucket: Bucket,
        index_key: Vec<u8>,
        precondition: Option<Precondition>,
    },
    /// Begins a multipart upload.
    #[non_exhaustive]
    CreateUpload { bucket: Bucket, upload: Upload },
    /// Stores a part, in the place of any that has its number.
    #[non_exhaustive]
    PutPart {
        upload: Upload,
        head: HeadBuf,
        content: Content,
    },
    /// Joins parts into an object and ends their upload, unless one of them has been uploaded again.
    #[non_exhaustive]
    CompleteUpload {
        upload: Upload,
        parts: Vec<Entry>,
        object: HeadBuf,
        precondition: Option<Precondition>,
    },
    /// Ends an upload, and deletes its parts.
    #[non_exhaustive]
    AbortUpload { upload: Upload },
    /// Gives the format features that attributes are about to need. It changes no entry.
    #[non_exhaustive]
    UseFeatures { features: Features },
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
            head,
            content,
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
            old: object.entry.clone(),
            new: description.head(object.entry.key())?,
        })
    }

    /// A change that makes a copy of this version of an object, which shares its extents.
    pub fn copy_object(
        source: &Object,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        precondition: Option<Precondition>,
    ) -> Result<Self, Error> {
        Self::link_object(source, true, bucket, key, description, precondition)
    }

    /// A change that gives this version of an object another key in its `bucket`, and a new description.
    pub fn rename_object(
        source: &Object,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        precondition: Option<Precondition>,
    ) -> Result<Self, Error> {
        let is_in_bucket = source.entry.key().starts_with(&bucket.object_prefix());
        assert!(is_in_bucket, "a rename stays within its bucket");
        Self::link_object(source, false, bucket, key, description, precondition)
    }

    fn link_object(
        source: &Object,
        is_copy: bool,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        precondition: Option<Precondition>,
    ) -> Result<Self, Error> {
        require_key_fits(key)?;
        Ok(Self::LinkObject {
            bucket: bucket.clone(),
            source: source.entry.clone(),
            is_copy,
            head: description.head(&bucket.object_key(key))?,
            precondition,
        })
    }

    /// A change that deletes this version of an object because of what these settings of its bucket say.
    pub fn expire_object(object: &Object, settings: &Settings) -> Self {
        Self::ExpireObject {
            object: object.entry.clone(),
            settings: settings.clone(),
        }
    }

    /// A change that stands for a write to a cache for which there is no room at all: the key has no object
    /// afterwards. It fails with [`Error::Full`] unless the bucket is a cache.
    pub fn evict_on_arrival(bucket: &Bucket, key: &str, precondition: Option<Precondition>) -> Self {
        Self::EvictOnArrival {
            bucket: bucket.clone(),
            index_key: bucket.object_key(key),
            precondition,
        }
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
            head,
            content,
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
        let mut entries: Vec<Entry> = Vec::with_capacity(parts.len());
        let mut object_bytes = 0;
        let mut slice = Slice::default();
        for part in parts {
            assert!(
                part.entry.key().starts_with(&part_prefix),
                "a part is of another upload"
            );
            assert!(
                entries.last().map(Entry::key) < Some(part.entry.key()),
                "the parts are out of order"
            );
            entries.push(part.entry.clone());
            object_bytes += part.content.bytes();
            slice.spend(Work::VISIT.times(2)).await;
        }
        require_within("bytes in an object", object_bytes, OBJECT_BYTES_MAX)?;
        Ok(Self::CompleteUpload {
            upload: upload.clone(),
            parts: entries,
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
        let empty = bucket.entry.content().clone();
        Ok(Self::DescribeBucket {
            old: bucket.clone(),
            new: Bucket::new(bucket.name(), bucket.id(), bucket.created_ms(), attributes, empty),
        })
    }

    /// A change that replaces the settings `old` of a bucket. Only the store has the empty content for it.
    pub(crate) fn configure_bucket(
        bucket: &Bucket,
        old: &Settings,
        fields: SettingsFields<'_>,
        empty: Content,
    ) -> Result<Self, Error> {
        let mut new = Settings::default();
        if fields != SettingsFields::default() {
            let description = Description {
                time_ms: 0,
                attributes: &fields.encode(),
            };
            let head = description.head(&bucket.settings_key())?;
            new.entry = Some(Handle::new(Entry::new(head.head(), empty, 0)));
        }
        Ok(Self::ConfigureBucket {
            bucket: bucket.clone(),
            old: old.clone(),
            new,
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
        let bucket = Bucket::new(name, id, description.time_ms, description.attributes, empty);
        let change = Self::CreateBucket { bucket: bucket.clone() };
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
        let upload = Upload {
            entry: Entry::new(head.head(), empty, 0),
        };
        let change = Self::CreateUpload {
            bucket: bucket.clone(),
            upload: upload.clone(),
        };
        Ok((change, upload))
    }

    /// The content that a writer has made for this change, if the change stores any.
    pub(super) fn written_content(&self) -> Option<&Content> {
        match self {
            Self::PutObject { content, .. } | Self::PutPart { content, .. } => Some(content),
            _ => None,
        }
    }

    /// The key of the object or the part that this change sets or removes, if it is of a kind that comes in numbers.
    pub(super) fn frequent_key(&self) -> Option<&[u8]> {
        match self {
            Self::PutObject { head, .. } | Self::PutPart { head, .. } => Some(head.head().key()),
            Self::DeleteObject { index_key, .. } => Some(index_key),
            Self::ExpireObject { object, .. } => Some(object.key()),
            _ => None,
        }
    }

    /// Lets go of what a decided change has thousands of, so that whoever drops it is not the last to hold those.
    pub(super) fn shed_bulk(&mut self) {
        if let Self::CompleteUpload { parts, .. } = self {
            parts.clear();
        }
    }

    /// What the format must have for this change's records.
    pub(super) fn features(&self) -> Features {
        match self {
            Self::ConfigureBucket { new, .. } if new.entry.is_some() => Features::BUCKET_SETTINGS,
            Self::LinkObject { .. } => Features::LINKS,
            Self::UseFeatures { features } => *features,
            _ if self.written_content().is_some_and(|content| content.map().is_some()) => Features::EXTENT_MAPS,
            _ => Features::empty(),
        }
    }
}
