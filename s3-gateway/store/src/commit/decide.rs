//! The store's rules: whether a change can be made to an index, and which records make it.

use smallvec::{SmallVec, smallvec};

use super::change::Change;
use super::precondition::Precondition;
use crate::error::Error;
use crate::format::{Fingerprinter, Head, KeyList, Record};
use crate::index::{Bucket, Index, Object, Upload};
use crate::slice::{Slice, Work};
use crate::space::Content;

/// The records of one change. Most changes have one.
pub type Records = SmallVec<[Record<Content>; 1]>;

/// The records that make a change to this index, or the reason why the change is refused. The records always apply.
///
/// It changes nothing and does no I/O. It is `async` only to yield while it checks thousands of parts.
pub async fn decide(index: &Index, change: &Change) -> Result<Records, Error> {
    match change {
        Change::CreateBucket { bucket, empty } => {
            if index.get(bucket.head.key()).is_some() {
                return Err(Error::BucketExists);
            }
            Ok(put(&bucket.head, empty))
        }
        Change::DescribeBucket { old, new } => {
            require_bucket(index, old)?;
            relabel(index, &old.head, &new.head)
        }
        Change::DeleteBucket { bucket } => {
            require_bucket(index, bucket)?;
            if index.within(bucket.object_prefix(), &[]).next().is_some() {
                return Err(Error::BucketNotEmpty);
            }
            Ok(smallvec![
                Record::RemovePrefix(bucket.upload_prefix()),
                Record::RemovePrefix(bucket.part_prefix()),
                Record::Remove(bucket.head.key().to_vec()),
            ])
        }
        Change::PutObject {
            bucket,
            object,
            precondition,
        } => {
            require_bucket(index, bucket)?;
            require_precondition(index, object.head.key(), precondition.as_ref())?;
            Ok(put(&object.head, &object.content))
        }
        Change::DescribeObject { old, new } => relabel(index, old, new),
        Change::DeleteObject {
            bucket,
            index_key,
            precondition,
        } => {
            require_bucket(index, bucket)?;
            require_precondition(index, index_key, precondition.as_ref())?;
            match index.get(index_key) {
                Some(_) => Ok(smallvec![Record::Remove(index_key.clone())]),
                None => Ok(Records::new()),
            }
        }
        Change::CreateUpload { bucket, upload, empty } => {
            require_bucket(index, bucket)?;
            Ok(put(&upload.head, empty))
        }
        Change::PutPart { upload, part } => {
            require_upload(index, upload)?;
            Ok(put(&part.head, &part.content))
        }
        Change::CompleteUpload {
            upload,
            parts,
            object,
            precondition,
        } => {
            require_upload(index, upload)?;
            let mut records: Records = smallvec![join(index, object, parts).await?];
            require_precondition(index, object.key(), precondition.as_ref())?;
            records.extend(end_upload(upload));
            Ok(records)
        }
        Change::AbortUpload { upload } => {
            require_upload(index, upload)?;
            Ok(end_upload(upload).into_iter().collect())
        }
    }
}

fn put(head: &Head, content: &Content) -> Records {
    smallvec![Record::Put(head.clone(), content.clone())]
}

/// The record that replaces the head `old`, which must be current, and keeps its content.
fn relabel(index: &Index, old: &Head, new: &Head) -> Result<Records, Error> {
    let content = content_of_current(index, old)?;
    Ok(smallvec![Record::Relabel(new.clone(), content.fingerprint())])
}

/// The record that joins parts, which must all be current, into an object.
async fn join(index: &Index, object: &Head, parts: &[Head]) -> Result<Record<Content>, Error> {
    let mut keys = KeyList::default();
    let mut fingerprinter = Fingerprinter::default();
    let mut slice = Slice::default();
    for part in parts {
        fingerprinter.add(content_of_current(index, part)?);
        keys.push(part.key());
        slice.spend(Work::LOOKUP).await;
    }
    Ok(Record::Join(object.clone(), fingerprinter.finish(), keys))
}

/// The records that remove an upload and all its parts.
fn end_upload(upload: &Upload) -> [Record<Content>; 2] {
    [
        Record::RemovePrefix(upload.part_prefix()),
        Record::Remove(upload.head.key().to_vec()),
    ]
}

/// The content that goes with a head. Fails if the head's key has been written or deleted since that head was read.
fn content_of_current<'a>(index: &'a Index, head: &Head) -> Result<&'a Content, Error> {
    match index.get(head.key()) {
        Some((current, content)) if current.is_same_version(head) => Ok(content),
        _ => Err(Error::Changed),
    }
}

/// Fails if the bucket has been deleted, even if another has been made under its name.
fn require_bucket(index: &Index, bucket: &Bucket) -> Result<(), Error> {
    match index.get(bucket.head.key()).map(Bucket::of_entry) {
        Some(current) if current.id() == bucket.id() => Ok(()),
        _ => Err(Error::NoSuchBucket),
    }
}

fn require_upload(index: &Index, upload: &Upload) -> Result<(), Error> {
    match index.get(upload.head.key()) {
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

        let parts: Vec<_> = Snapshot(index.clone()).parts(&upload, 0).collect();
        let lookups_before = Index::lookups_on_this_thread();
        let change = in_slices(Change::complete_upload(&upload, &parts, PLAIN, None)).unwrap();
        make(&mut index, &change);
        assert!(Index::lookups_on_this_thread() - lookups_before >= 2 * parts.len());
        let object = Snapshot(index).object(&bucket, "key").unwrap();
        assert_eq!(object.content.part_count(), parts.len());
    }
}
