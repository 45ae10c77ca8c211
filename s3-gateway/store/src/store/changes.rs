//! The changes that a store commits. Each is decided at the owner, against an index that includes pending commits,
//! and returns once it is durable. One whose future is dropped may still happen.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use kantele_runtime::Device;

use crate::commit::{Precondition, Request};
use crate::error::require_within as within;
use crate::format::{Fingerprinter, Head, KeyList};
use crate::index::Index;
use crate::limits::{ATTRIBUTE_BYTES_MAX, KEY_BYTES_MAX, OBJECT_BYTES_MAX, PARTS_MAX};
use crate::{Bucket, Content, Error, Object, Part, Store, Upload};

/// Says whether a change may go ahead, given the object that the key has at that moment.
pub type Condition = Option<Box<dyn Fn(Option<&Object>) -> bool + Send + Sync>>;

type Record = crate::format::Record<Content>;

impl Precondition {
    pub fn into_condition(self) -> Condition {
        Some(Box::new(move |current| self.holds(current)))
    }
}

pub fn condition_holds(condition: &Condition, current: Option<&Object>) -> bool {
    condition.as_ref().is_none_or(|holds| holds(current))
}

/// What is stored beside content. The store does not interpret it.
#[derive(Clone, Copy)]
pub struct Description<'a> {
    pub time_ms: u64,
    pub attributes: &'a [u8],
}

impl Description<'_> {
    fn check(self, name: &str) -> Result<Self, Error> {
        within("bytes in a key", name.len() as u64, KEY_BYTES_MAX as u64)?;
        within(
            "bytes of metadata",
            self.attributes.len() as u64,
            ATTRIBUTE_BYTES_MAX as u64,
        )?;
        Ok(self)
    }

    fn head(self, index_key: &[u8]) -> Head {
        Head::new(index_key, self.time_ms, self.attributes)
    }
}

fn require_bucket(index: &Index, bucket: &Bucket) -> Result<(), Error> {
    let current = index.get(bucket.head.key()).map(|entry| Bucket::of_entry(entry).id());
    if current == Some(bucket.id()) {
        Ok(())
    } else {
        Err(Error::NoSuchBucket)
    }
}

fn require_upload(index: &Index, upload: &Upload) -> Result<(), Error> {
    index.get(upload.head.key()).map(drop).ok_or(Error::NoSuchUpload)
}

fn require_unchanged(index: &Index, head: &Head) -> Result<(), Error> {
    index
        .get(head.key())
        .filter(|(current, _)| current.is_same_version(head))
        .map(drop)
        .ok_or(Error::Changed)
}

fn require_condition(index: &Index, key: &[u8], condition: &Condition) -> Result<(), Error> {
    let Some(condition) = condition else { return Ok(()) };
    let current = index.get(key).map(Object::of_entry);
    if condition(current.as_ref()) {
        Ok(())
    } else {
        Err(Error::ConditionFailed {
            object_exists: current.is_some(),
        })
    }
}

fn end_upload(upload: &Upload) -> [Record; 2] {
    [
        Record::RemovePrefix(upload.part_prefix()),
        Record::Remove(upload.head.key().to_vec()),
    ]
}

impl<D: Device> Store<D> {
    pub(crate) async fn commit(
        &self,
        decide: impl Fn(&Index) -> Result<Vec<Record>, Error> + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let place = self.shared.places.acquire_arc().await;
        let decide = Arc::new(move |index: &Index| (&place, decide(index)).1);
        self.with_room(async || self.ask(|reply| Request::Commit(decide.clone(), reply)).await?)
            .await
    }

    fn new_id(&self) -> u64 {
        self.shared.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Content from before the store was opened again lies in extents that are free now.
    fn require_own(&self, content: &Content) -> Result<(), Error> {
        if content.belongs_to(&self.shared.space) {
            Ok(())
        } else {
            Err(Error::Closed)
        }
    }

    pub async fn create_bucket(&self, name: &str, description: Description<'_>) -> Result<Bucket, Error> {
        let Description { time_ms, attributes } = description.check(name)?;
        let bucket = Bucket::new(name, self.new_id(), time_ms, attributes);
        let (head, empty) = (bucket.head.clone(), Content::empty(&self.shared.space));
        self.commit(move |index| match index.get(head.key()) {
            Some(_) => Err(Error::BucketExists),
            None => Ok(vec![Record::Put(head.clone(), empty.clone())]),
        })
        .await?;
        Ok(bucket)
    }

    /// Fails with [`Error::Changed`] if the bucket's attributes are no longer those of `bucket`.
    pub async fn describe_bucket(&self, bucket: &Bucket, attributes: &[u8]) -> Result<(), Error> {
        Description { time_ms: 0, attributes }.check("")?;
        let empty = Content::empty(&self.shared.space).fingerprint();
        let (head, bucket) = (
            Bucket::new(bucket.name(), bucket.id(), bucket.created_ms(), attributes).head,
            bucket.clone(),
        );
        self.commit(move |index| {
            require_bucket(index, &bucket)?;
            require_unchanged(index, &bucket.head)?;
            Ok(vec![Record::Relabel(head.clone(), empty)])
        })
        .await
    }

    /// Its unfinished uploads go with it.
    pub async fn delete_bucket(&self, bucket: &Bucket) -> Result<(), Error> {
        let bucket = bucket.clone();
        self.commit(move |index| {
            require_bucket(index, &bucket)?;
            if index.within(bucket.object_key(""), &[]).next().is_some() {
                return Err(Error::BucketNotEmpty);
            }
            let uploads = [bucket.upload_prefix(), bucket.part_prefix()].map(Record::RemovePrefix);
            Ok(uploads
                .into_iter()
                .chain([Record::Remove(bucket.head.key().to_vec())])
                .collect())
        })
        .await
    }

    /// `content` comes fresh from a [`Writer`](crate::Writer), and is stored under one key only.
    pub async fn put_object(
        &self,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        content: Content,
        condition: Condition,
    ) -> Result<(), Error> {
        self.require_own(&content)?;
        let (head, bucket) = (description.check(key)?.head(&bucket.object_key(key)), bucket.clone());
        self.commit(move |index| {
            require_bucket(index, &bucket)?;
            require_condition(index, head.key(), &condition)?;
            Ok(vec![Record::Put(head.clone(), content.clone())])
        })
        .await
    }

    /// Gives an object a new description and keeps its content. Fails with [`Error::Changed`] if it is not current.
    pub async fn describe_object(&self, object: &Object, description: Description<'_>) -> Result<(), Error> {
        let (old, new) = (object.head.clone(), description.check("")?.head(object.head.key()));
        let fingerprint = object.content.fingerprint();
        self.commit(move |index| {
            require_unchanged(index, &old).map(|()| vec![Record::Relabel(new.clone(), fingerprint)])
        })
        .await
    }

    /// Succeeds also if there is no such object.
    pub async fn delete_object(&self, bucket: &Bucket, key: &str, condition: Condition) -> Result<(), Error> {
        let (key, bucket) = (bucket.object_key(key), bucket.clone());
        self.commit(move |index| {
            require_bucket(index, &bucket)?;
            require_condition(index, &key, &condition)?;
            Ok(index
                .get(&key)
                .map(|_| Record::Remove(key.clone()))
                .into_iter()
                .collect())
        })
        .await
    }

    pub async fn create_upload(
        &self,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
    ) -> Result<Upload, Error> {
        let upload = Upload {
            head: description.check(key)?.head(&bucket.upload_key(key, self.new_id())),
        };
        let (head, bucket, empty) = (upload.head.clone(), bucket.clone(), Content::empty(&self.shared.space));
        self.commit(move |index| {
            require_bucket(index, &bucket).map(|()| vec![Record::Put(head.clone(), empty.clone())])
        })
        .await?;
        Ok(upload)
    }

    /// `content` is as for [`Store::put_object`].
    pub async fn put_part(
        &self,
        upload: &Upload,
        number: u16,
        description: Description<'_>,
        content: Content,
    ) -> Result<(), Error> {
        self.require_own(&content)?;
        within("part numbers", number.into(), PARTS_MAX.into())?;
        let (head, upload) = (description.check("")?.head(&upload.part_key(number)), upload.clone());
        self.commit(move |index| {
            require_upload(index, &upload).map(|()| vec![Record::Put(head.clone(), content.clone())])
        })
        .await
    }

    /// Joins parts, given in ascending order, into the object, and ends the upload. No data is copied.
    /// Fails with [`Error::Changed`] if one of them has been uploaded again.
    pub async fn complete_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        description: Description<'_>,
        condition: Condition,
    ) -> Result<(), Error> {
        let prefix = upload.part_prefix();
        assert!(parts.iter().all(|part| part.head.key().starts_with(&prefix)));
        assert!(parts.is_sorted_by(|before, after| before.number() < after.number()));
        within(
            "bytes in an object",
            parts.iter().map(|part| part.content.bytes()).sum(),
            OBJECT_BYTES_MAX,
        )?;
        let (head, upload) = (description.check("")?.head(&upload.object_key()), upload.clone());
        let mut fingerprinter = Fingerprinter::default();
        parts.iter().for_each(|part| fingerprinter.add(&part.content));
        let fingerprint = fingerprinter.finish();
        let parts: Vec<Head> = parts.iter().map(|part| part.head.clone()).collect();
        self.commit(move |index| {
            require_upload(index, &upload)?;
            parts.iter().try_for_each(|part| require_unchanged(index, part))?;
            require_condition(index, head.key(), &condition)?;
            let mut keys = KeyList::default();
            parts.iter().for_each(|part| keys.push(part.key()));
            let join = Record::Join(head.clone(), fingerprint, keys);
            Ok([join].into_iter().chain(end_upload(&upload)).collect())
        })
        .await
    }

    pub async fn abort_upload(&self, upload: &Upload) -> Result<(), Error> {
        let upload = upload.clone();
        self.commit(move |index| require_upload(index, &upload).map(|()| end_upload(&upload).into()))
            .await
    }
}
