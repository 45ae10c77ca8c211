//! Buckets, objects, uploads and parts, as entries of the one index. Numbers in keys are big-endian, so that they sort.

use std::collections::BTreeSet;

use bytes::Buf;

use crate::content::Content;
use crate::format::Head;
use crate::index::Index;

const BUCKET: u8 = b'b';
const OBJECT: u8 = b'o';
const PART: u8 = b'p';
const UPLOAD: u8 = b'u';
/// The kind, and the bucket's id.
const SCOPE_BYTES: usize = 9;
/// A zero, and the upload's id.
const UPLOAD_SUFFIX_BYTES: usize = 9;

pub(crate) fn is_object(head: &Head) -> bool {
    head.key()[0] == OBJECT
}

/// The accessors below rely on this, so it is checked for whatever comes from a disk.
pub(crate) fn is_well_formed(head: &Head) -> bool {
    let key = head.key();
    let is_text = |from, trailer| {
        key.get(from..key.len().saturating_sub(trailer))
            .is_some_and(|text| str::from_utf8(text).is_ok())
    };
    match key.first() {
        Some(&BUCKET) => is_text(1, 0) && head.attributes().len() >= 8,
        Some(&OBJECT) => is_text(SCOPE_BYTES, 0),
        Some(&UPLOAD) => is_text(SCOPE_BYTES, UPLOAD_SUFFIX_BYTES),
        Some(&PART) => key.len() == SCOPE_BYTES + 8 + 2,
        _ => false,
    }
}

/// The ids of the buckets that have objects, but no entry of their own. Only a salvage finds any.
pub(crate) fn lost_buckets(index: &Index) -> Vec<u64> {
    let known: BTreeSet<u64> = index
        .within(vec![BUCKET], &[])
        .map(|(head, _)| Bucket(head.clone()).id())
        .collect();
    let first_from = |id: u64| Some((&index.within(vec![OBJECT], &id.to_be_bytes()).next()?.0.key()[1..]).get_u64());
    let occupied = std::iter::successors(first_from(0), |id| first_from(id.checked_add(1)?));
    occupied.filter(|id| !known.contains(id)).collect()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("heads are well-formed")
}

/// One incarnation of a bucket. If it is deleted and made again, changes that name the old one fail.
#[derive(Clone)]
pub struct Bucket(pub(crate) Head);

impl Bucket {
    pub(crate) fn index_key(name: &str) -> Vec<u8> {
        [&[BUCKET], name.as_bytes()].concat()
    }

    pub(crate) fn head(name: &str, id: u64, created_ms: u64, attributes: &[u8]) -> Head {
        Head::new(
            &Self::index_key(name),
            created_ms,
            &[&id.to_le_bytes(), attributes].concat(),
        )
    }

    pub fn name(&self) -> &str {
        text(&self.0.key()[1..])
    }

    pub fn created_ms(&self) -> u64 {
        self.0.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        &self.0.attributes()[8..]
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.attributes().get_u64_le()
    }

    fn scoped(&self, kind: u8, rest: &[u8]) -> Vec<u8> {
        [&[kind][..], &self.id().to_be_bytes(), rest].concat()
    }

    pub(crate) fn object_key(&self, key: &str) -> Vec<u8> {
        self.scoped(OBJECT, key.as_bytes())
    }

    pub(crate) fn upload_key(&self, key: &str, id: u64) -> Vec<u8> {
        self.scoped(UPLOAD, &Snapshot::upload_position(key, id))
    }

    /// The prefixes of all its uploads and of all their parts.
    pub(crate) fn upload_prefixes(&self) -> [Vec<u8>; 2] {
        [self.scoped(UPLOAD, &[]), self.scoped(PART, &[])]
    }
}

/// One version of an object. Holding it keeps that version readable through an overwrite or a delete.
#[derive(Clone)]
pub struct Object {
    pub(crate) head: Head,
    pub content: Content,
}

impl Object {
    pub(crate) fn new((head, content): (&Head, &Content)) -> Self {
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

#[derive(Clone)]
pub struct Upload(pub(crate) Head);

impl Upload {
    pub fn key(&self) -> &str {
        text(&self.0.key()[SCOPE_BYTES..self.0.key().len() - UPLOAD_SUFFIX_BYTES])
    }

    /// Never used twice in a store, and larger for later uploads.
    pub fn id(&self) -> u64 {
        (&self.0.key()[self.0.key().len() - 8..]).get_u64()
    }

    pub fn created_ms(&self) -> u64 {
        self.0.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.0.attributes()
    }

    fn bucket_id(&self) -> &[u8] {
        &self.0.key()[1..SCOPE_BYTES]
    }

    pub(crate) fn object_key(&self) -> Vec<u8> {
        [&[OBJECT], self.bucket_id(), self.key().as_bytes()].concat()
    }

    pub(crate) fn part_prefix(&self) -> Vec<u8> {
        [&[PART], self.bucket_id(), &self.id().to_be_bytes()].concat()
    }

    pub(crate) fn part_key(&self, number: u16) -> Vec<u8> {
        [&self.part_prefix()[..], &number.to_be_bytes()].concat()
    }
}

#[derive(Clone)]
pub struct Part {
    pub(crate) head: Head,
    pub content: Content,
}

impl Part {
    pub fn number(&self) -> u16 {
        (&self.head.key()[SCOPE_BYTES + 8..]).get_u16()
    }

    pub fn modified_ms(&self) -> u64 {
        self.head.modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.head.attributes()
    }
}

/// Everything that was committed at one moment. It pins all of that, so take what is needed and let it go.
/// Lists are in plain byte order, and start at `from` or after it.
#[derive(Clone, Default)]
pub struct Snapshot(pub(crate) Index);

impl Snapshot {
    pub fn bucket(&self, name: &str) -> Option<Bucket> {
        self.0
            .get(&Bucket::index_key(name))
            .map(|(head, _)| Bucket(head.clone()))
    }

    pub fn buckets(&self, from: &str) -> impl Iterator<Item = Bucket> + use<'_> {
        self.0
            .within(vec![BUCKET], from.as_bytes())
            .map(|(head, _)| Bucket(head.clone()))
    }

    pub fn object(&self, bucket: &Bucket, key: &str) -> Option<Object> {
        self.0.get(&bucket.object_key(key)).map(Object::new)
    }

    pub fn objects(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Object> + use<'_> {
        self.0.within(bucket.scoped(OBJECT, &[]), from).map(Object::new)
    }

    pub fn upload(&self, bucket: &Bucket, key: &str, id: u64) -> Option<Upload> {
        self.0
            .get(&bucket.upload_key(key, id))
            .map(|(head, _)| Upload(head.clone()))
    }

    /// Ordered as if each were named by [`Snapshot::upload_position`].
    pub fn uploads(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Upload> + use<'_> {
        self.0
            .within(bucket.scoped(UPLOAD, &[]), from)
            .map(|(head, _)| Upload(head.clone()))
    }

    pub fn upload_position(key: &str, id: u64) -> Vec<u8> {
        [key.as_bytes(), &[0], &id.to_be_bytes()].concat()
    }

    pub fn parts(&self, upload: &Upload, from: u16) -> impl Iterator<Item = Part> + use<'_> {
        let entries = self.0.within(upload.part_prefix(), &from.to_be_bytes());
        entries.map(|(head, content)| Part {
            head: head.clone(),
            content: content.clone(),
        })
    }
}
