//! Buckets, objects, uploads and parts, as entries of the one index. `format/key.rs` lays out their keys.

use std::collections::BTreeSet;

use bytes::Buf;

use super::tree::Index;
use crate::format::Head;
use crate::format::key::{BUCKET, ID_BYTES, KIND_BYTES, OBJECT, PART, SCOPE_BYTES, UPLOAD, UPLOAD_SUFFIX_BYTES};
use crate::slice::{Slice, Work};
use crate::space::Content;

/// The name or the S3 key within an entry's key.
fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("heads are well-formed")
}

/// One incarnation of a bucket. If the bucket is deleted and made again, changes that name the old one fail.
#[derive(Clone)]
pub struct Bucket {
    /// Its attributes are the bucket's id, and then those that the caller gave.
    pub(crate) head: Head,
}

impl Bucket {
    pub(crate) fn new(name: &str, id: u64, created_ms: u64, attributes: &[u8]) -> Self {
        let id_and_attributes = [&id.to_le_bytes(), attributes].concat();
        Self {
            head: Head::new(&Self::index_key(name), created_ms, &id_and_attributes),
        }
    }

    pub(crate) fn of_entry((head, _): (&Head, &Content)) -> Self {
        Self { head: head.clone() }
    }

    fn index_key(name: &str) -> Vec<u8> {
        [&[BUCKET], name.as_bytes()].concat()
    }

    pub fn name(&self) -> &str {
        text(&self.head.key()[KIND_BYTES..])
    }

    pub fn created_ms(&self) -> u64 {
        self.head.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        &self.head.attributes()[ID_BYTES..]
    }

    /// The bucket's id, which is never used twice in a store.
    pub(crate) fn id(&self) -> u64 {
        self.head.attributes().get_u64_le()
    }

    /// The index key of an entry of this kind within the bucket.
    fn scoped(&self, kind: u8, rest: &[u8]) -> Vec<u8> {
        [&[kind][..], &self.id().to_be_bytes(), rest].concat()
    }

    /// The index key of the object with this S3 key.
    pub(crate) fn object_key(&self, key: &str) -> Vec<u8> {
        self.scoped(OBJECT, key.as_bytes())
    }

    /// The index key of the upload with this S3 key and this id.
    pub(crate) fn upload_key(&self, key: &str, id: u64) -> Vec<u8> {
        self.scoped(UPLOAD, &Snapshot::upload_position(key, id))
    }

    /// What the index keys of all the bucket's objects start with.
    pub(crate) fn object_prefix(&self) -> Vec<u8> {
        self.scoped(OBJECT, &[])
    }

    /// What the index keys of all the bucket's uploads start with.
    pub(crate) fn upload_prefix(&self) -> Vec<u8> {
        self.scoped(UPLOAD, &[])
    }

    /// What the index keys of the parts of all the bucket's uploads start with.
    pub(crate) fn part_prefix(&self) -> Vec<u8> {
        self.scoped(PART, &[])
    }
}

/// One version of an object. Holding it keeps that version readable through an overwrite or a delete.
#[derive(Clone)]
pub struct Object {
    pub(crate) head: Head,
    pub content: Content,
}

impl Object {
    pub(crate) fn of_entry((head, content): (&Head, &Content)) -> Self {
        Self {
            head: head.clone(),
            content: content.clone(),
        }
    }

    pub fn key(&self) -> &str {
        text(&self.head.key()[SCOPE_BYTES..])
    }

    pub fn modified_ms(&self) -> u64 {
        self.head.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.head.attributes()
    }
}

/// A multipart upload that has been neither completed nor aborted.
#[derive(Clone)]
pub struct Upload {
    pub(crate) head: Head,
}

impl Upload {
    fn of_entry((head, _): (&Head, &Content)) -> Self {
        Self { head: head.clone() }
    }

    /// The key of the object that the upload is to make.
    pub fn key(&self) -> &str {
        let index_key = self.head.key();
        text(&index_key[SCOPE_BYTES..index_key.len() - UPLOAD_SUFFIX_BYTES])
    }

    /// The upload's id, which is never used twice in a store, and is larger for later uploads.
    pub fn id(&self) -> u64 {
        let index_key = self.head.key();
        (&index_key[index_key.len() - ID_BYTES..]).get_u64()
    }

    pub fn created_ms(&self) -> u64 {
        self.head.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.head.attributes()
    }

    /// The id of the upload's bucket, as keys have it.
    fn bucket_id(&self) -> &[u8] {
        &self.head.key()[KIND_BYTES..SCOPE_BYTES]
    }

    /// The index key of the object that the upload is to make.
    pub(crate) fn object_key(&self) -> Vec<u8> {
        [&[OBJECT], self.bucket_id(), self.key().as_bytes()].concat()
    }

    /// What the index keys of all the upload's parts start with.
    pub(crate) fn part_prefix(&self) -> Vec<u8> {
        [&[PART], self.bucket_id(), &self.id().to_be_bytes()].concat()
    }

    /// The index key of the upload's part with this number.
    pub(crate) fn part_key(&self, number: u16) -> Vec<u8> {
        [&self.part_prefix()[..], &number.to_be_bytes()].concat()
    }
}

/// One version of a part of an upload.
#[derive(Clone)]
pub struct Part {
    pub(crate) head: Head,
    pub content: Content,
}

impl Part {
    fn of_entry((head, content): (&Head, &Content)) -> Self {
        Self {
            head: head.clone(),
            content: content.clone(),
        }
    }

    pub fn number(&self) -> u16 {
        (&self.head.key()[SCOPE_BYTES + ID_BYTES..]).get_u16()
    }

    pub fn modified_ms(&self) -> u64 {
        self.head.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.head.attributes()
    }
}

/// Everything that was committed at one moment. Its lists are in plain byte order, and start at `from` or after it.
///
/// A snapshot pins all that it holds, and dropping it frees whatever has been deleted meanwhile, at once. So take what
/// is needed, and let the snapshot go before the next await.
#[derive(Clone, Default)]
pub struct Snapshot(pub(crate) Index);

impl Snapshot {
    pub fn bucket(&self, name: &str) -> Option<Bucket> {
        self.0.get(&Bucket::index_key(name)).map(Bucket::of_entry)
    }

    pub fn buckets(&self, from: &str) -> impl Iterator<Item = Bucket> + use<'_> {
        self.0.within(vec![BUCKET], from.as_bytes()).map(Bucket::of_entry)
    }

    pub fn object(&self, bucket: &Bucket, key: &str) -> Option<Object> {
        self.0.get(&bucket.object_key(key)).map(Object::of_entry)
    }

    pub fn objects(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Object> + use<'_> {
        self.0.within(bucket.object_prefix(), from).map(Object::of_entry)
    }

    pub fn upload(&self, bucket: &Bucket, key: &str, id: u64) -> Option<Upload> {
        self.0.get(&bucket.upload_key(key, id)).map(Upload::of_entry)
    }

    /// A bucket's uploads, ordered as if each were named by its [`Snapshot::upload_position`].
    pub fn uploads(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Upload> + use<'_> {
        self.0.within(bucket.upload_prefix(), from).map(Upload::of_entry)
    }

    /// Where an upload comes in the list of its bucket's uploads.
    pub fn upload_position(key: &str, id: u64) -> Vec<u8> {
        [key.as_bytes(), &[0], &id.to_be_bytes()].concat()
    }

    pub fn parts(&self, upload: &Upload, from: u16) -> impl Iterator<Item = Part> + use<'_> {
        let entries = self.0.within(upload.part_prefix(), &from.to_be_bytes());
        entries.map(Part::of_entry)
    }
}

/// The ids of the buckets that have objects, but no entry of their own. Only a salvage finds any.
pub(super) async fn lost_buckets(index: &Index, slice: &mut Slice) -> Vec<u64> {
    let mut known = BTreeSet::new();
    for entry in index.within(vec![BUCKET], &[]) {
        known.insert(Bucket::of_entry(entry).id());
        slice.spend(Work::LOOKUP).await;
    }

    let mut lost = Vec::new();
    let mut occupied = first_occupied_bucket(index, 0);
    while let Some(id) = occupied {
        if !known.contains(&id) {
            lost.push(id);
        }
        let Some(next_id) = id.checked_add(1) else { break };
        occupied = first_occupied_bucket(index, next_id);
        slice.spend(Work::LOOKUP).await;
    }
    lost
}

/// The lowest bucket id, from `from` on, that any object has.
fn first_occupied_bucket(index: &Index, from: u64) -> Option<u64> {
    let (head, _) = index.within(vec![OBJECT], &from.to_be_bytes()).next()?;
    Some((&head.key()[KIND_BYTES..]).get_u64())
}
