//! The store's rules: whether a change can be made to an index, and which records make it.

use smallvec::{SmallVec, smallvec};

use super::change::Change;
use super::precondition::Precondition;
use crate::error::{Error, require_within};
use crate::format::{Fingerprinter, Head, KeyList, Record, key};
use crate::index::{Bucket, Entry, Handle, Index, Object, Settings, Upload};
use crate::limits::CACHES_MAX;
use crate::slice::{Slice, Work};
use crate::space::Content;

/// The records of one change. Most changes have one.
pub type Records<'a> = SmallVec<[Record<'a, Content>; 1]>;

/// The records that make a change to this index, or the reason why the change is refused. The records always apply.
///
/// It changes nothing and does no I/O. It is `async` only to yield while it checks thousands of parts.
pub async fn decide<'a>(index: &Index, change: &'a Change) -> Result<Records<'a>, Error> {
    match change {
        Change::CreateBucket { bucket } => {
            if index.get(bucket.entry.key()).is_some() {
                return Err(Error::BucketExists);
            }
            Ok(put_entry(&bucket.entry))
        }
        Change::DescribeBucket { old, new } => {
            require_bucket(index, old)?;
            relabel(index, &old.entry, new.entry.head())
        }
        Change::ConfigureBucket { bucket, old, new } => configure(index, bucket, old, new),
        Change::DeleteBucket { bucket } => delete_bucket(index, bucket),
        Change::PutObject {
            bucket,
            head,
            content,
            precondition,
        } => {
            require_bucket(index, bucket)?;
            require_precondition(index, head.head().key(), precondition.as_ref())?;
            Ok(smallvec![Record::Put(head.head(), content.clone())])
        }
        Change::DescribeObject { old, new } => relabel(index, old, new.head()),
        Change::LinkObject {
            bucket,
            source,
            is_copy,
            head,
            precondition,
        } => {
            require_bucket(index, bucket)?;
            let fingerprint = content_of_current(index, source)?.fingerprint();
            require_precondition(index, head.head().key(), precondition.as_ref())?;
            let record = if *is_copy { Record::Share } else { Record::Move };
            Ok(smallvec![record(head.head(), fingerprint, source.key())])
        }
        Change::DeleteObject {
            bucket,
            index_key,
            precondition,
        } => delete_object(index, bucket, index_key, precondition.as_ref()),
        Change::ExpireObject { object, settings } => {
            require_settings(index, key::bucket_id(object.key()), settings)?;
            content_of_current(index, object)?;
            Ok(smallvec![Record::Remove(object.key())])
        }
        Change::EvictOnArrival {
            bucket,
            index_key,
            precondition,
        } => {
            let records = delete_object(index, bucket, index_key, precondition.as_ref())?;
            index.ledger().cache(bucket.id()).ok_or(Error::Full)?;
            Ok(records)
        }
        // The stager chooses the victims, and adds a record for each.
        Change::Evict { .. } => Ok(Records::new()),
        // The stager writes the superblock.
        Change::UseFeatures { .. } => Ok(Records::new()),
        Change::CreateUpload { bucket, upload } => {
            require_bucket(index, bucket)?;
            Ok(put_entry(&upload.entry))
        }
        Change::PutPart { upload, head, content } => {
            require_upload(index, upload)?;
            Ok(smallvec![Record::Put(head.head(), content.clone())])
        }
        Change::CompleteUpload {
            upload,
            parts,
            object,
            precondition,
        } => {
            require_upload(index, upload)?;
            let mut records: Records = smallvec![join(index, object.head(), parts).await?];
            require_precondition(index, object.head().key(), precondition.as_ref())?;
            records.extend(end_upload(upload));
            Ok(records)
        }
        Change::AbortUpload { upload } => {
            require_upload(index, upload)?;
            Ok(end_upload(upload).into_iter().collect())
        }
    }
}

fn put_entry(entry: &Entry) -> Records<'_> {
    smallvec![Record::Put(entry.head(), entry.content().clone())]
}

fn configure<'a>(index: &Index, bucket: &Bucket, old: &'a Settings, new: &'a Settings) -> Result<Records<'a>, Error> {
    require_bucket(index, bucket)?;
    require_settings(index, bucket.id(), old)?;
    if new.fields().is_cache && !old.fields().is_cache {
        let cache_count = index.ledger().cache_count() + 1;
        require_within("cache buckets", cache_count as u64, CACHES_MAX as u64)?;
    }
    Ok(match (&old.entry, &new.entry) {
        (_, Some(new)) => put_entry(new),
        (Some(old), None) => smallvec![Record::Remove(old.key())],
        (None, None) => Records::new(),
    })
}

fn delete_bucket<'a>(index: &Index, bucket: &'a Bucket) -> Result<Records<'a>, Error> {
    require_bucket(index, bucket)?;
    if index.within(bucket.object_prefix(), &[]).next().is_some() {
        return Err(Error::BucketNotEmpty);
    }
    Ok(smallvec![
        Record::RemovePrefix(bucket.upload_prefix().into()),
        Record::RemovePrefix(bucket.part_prefix().into()),
        Record::RemovePrefix(bucket.settings_key().into()),
        Record::Remove(bucket.entry.key()),
    ])
}

fn delete_object<'a>(
    index: &Index,
    bucket: &Bucket,
    index_key: &'a [u8],
    precondition: Option<&Precondition>,
) -> Result<Records<'a>, Error> {
    require_bucket(index, bucket)?;
    require_precondition(index, index_key, precondition)?;
    match index.get(index_key) {
        Some(_) => Ok(smallvec![Record::Remove(index_key)]),
        None => Ok(Records::new()),
    }
}

/// The record that replaces the head of `old`, which must be current, and keeps its content.
fn relabel<'a>(index: &Index, old: &Entry, new: Head<'a>) -> Result<Records<'a>, Error> {
    let content = content_of_current(index, old)?;
    Ok(smallvec![Record::Relabel(new, content.fingerprint())])
}

/// The record that joins parts, which must all be current, into an object.
async fn join<'a>(index: &Index, object: Head<'a>, parts: &[Entry]) -> Result<Record<'a, Content>, Error> {
    let mut keys = KeyList::default();
    let mut fingerprinter = Fingerprinter::default();
    let mut slice = Slice::default();
    for part in parts {
        fingerprinter.add(content_of_current(index, part)?);
        keys.push(part.key());
        slice.spend(Work::LOOKUP).await;
    }
    Ok(Record::Join(object, fingerprinter.finish(), keys))
}

/// The records that remove an upload and all its parts.
fn end_upload(upload: &Upload) -> [Record<'_, Content>; 2] {
    [
        Record::RemovePrefix(upload.part_prefix().into()),
        Record::Remove(upload.entry.key()),
    ]
}

/// The content of an entry. Fails if the entry's key has been written or deleted since that entry was read.
fn content_of_current<'a>(index: &'a Index, entry: &Entry) -> Result<&'a Content, Error> {
    match index.get(entry.key()) {
        Some(current) if current.is_same_version(entry) => Ok(current.content()),
        _ => Err(Error::Changed),
    }
}

/// Fails if the bucket has been deleted, even if another has been made under its name.
fn require_bucket(index: &Index, bucket: &Bucket) -> Result<(), Error> {
    match index.get(bucket.entry.key()) {
        Some(current) if Bucket::id_in(current) == bucket.id() => Ok(()),
        _ => Err(Error::NoSuchBucket),
    }
}

/// Fails unless a bucket's settings are still these.
fn require_settings(index: &Index, bucket_id: u64, settings: &Settings) -> Result<(), Error> {
    let entry = index
        .get(&key::scope(key::SETTINGS, bucket_id))
        .cloned()
        .map(Handle::new);
    if !settings.is_same_version(&Settings { entry }) {
        return Err(Error::Changed);
    }
    Ok(())
}

fn require_upload(index: &Index, upload: &Upload) -> Result<(), Error> {
    match index.get(upload.entry.key()) {
        Some(_) => Ok(()),
        None => Err(Error::NoSuchUpload),
    }
}

fn require_precondition(index: &Index, index_key: &[u8], precondition: Option<&Precondition>) -> Result<(), Error> {
    let Some(precondition) = precondition else {
        return Ok(());
    };
    let current = index.get(index_key).map(Object::of_entry);
    precondition.require(current.as_ref())
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::Arc;
    use std::task::{Context, Poll, Waker};

    use super::*;
    use crate::commit::Description;
    use crate::index::Snapshot;
    use crate::limits::PARTS_MAX;

    const PLAIN: Description = Description {
        time_ms: 0,
        attributes: b"",
    };

    /// Runs a future that waits for nothing, and checks that none of its turns makes many lookups.
    fn in_slices<T>(future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            let lookups_before = Index::lookups_on_this_thread();
            let poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let lookups = Index::lookups_on_this_thread() - lookups_before;
            assert!(lookups <= 300, "one turn made {lookups} lookups");
            if let Poll::Ready(result) = poll {
                return result;
            }
        }
    }

    fn make(index: &mut Index, change: &Change) {
        in_slices(async {
            for record in decide(index, change).await.unwrap() {
                index.apply(record, &mut Slice::default(), None).await.unwrap();
            }
        });
    }

    /// Lookups allocate nothing, so the tests that watch the allocator cannot see them.
    #[test]
    fn ten_thousand_parts_are_checked_and_joined_in_slices() {
        let space = Arc::default();
        let empty = || Content::empty(&space);
        let mut index = Index::default();
        let (change, bucket) = Change::create_bucket("bucket", 1, PLAIN, empty()).unwrap();
        make(&mut index, &change);
        let (change, upload) = Change::create_upload(&bucket, "key", 2, PLAIN, empty()).unwrap();
        make(&mut index, &change);
        for number in 1..=PARTS_MAX {
            make(&mut index, &Change::put_part(&upload, number, PLAIN, empty()).unwrap());
        }

        let parts: Vec<_> = Snapshot::of(index.clone()).parts(&upload, 0).collect();
        let lookups_before = Index::lookups_on_this_thread();
        let change = in_slices(Change::complete_upload(&upload, &parts, PLAIN, None)).unwrap();
        make(&mut index, &change);
        assert!(Index::lookups_on_this_thread() - lookups_before >= 2 * parts.len());
        let object = Snapshot::of(index).object(&bucket, "key").unwrap();
        assert_eq!(object.content.part_count(), parts.len());
    }
}
