//! Buckets, objects, uploads and parts, as entries of the one index. `format/key.rs` lays out their keys.

use bytes::Buf;

use super::entry::Entry;
use super::handles::Handle;
use super::ledger::settings_in;
use crate::format::key::{self, BUCKET, ID_BYTES, KIND_BYTES, OBJECT, PART, SCOPE_BYTES, UPLOAD, UPLOAD_SUFFIX_BYTES};
use crate::format::{HeadBuf, SettingsFields};
use crate::space::Content;

/// The name or the S3 key within an entry's key.
fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("heads are well-formed")
}

/// One incarnation of a bucket. If the bucket is deleted and made again, changes that name the old one fail.
#[derive(Clone)]
pub struct Bucket {
    /// Its attributes are the bucket's id, and then those that the caller gave.
    pub(crate) entry: Handle,
}

impl Bucket {
    pub(crate) fn new(name: &str, id: u64, created_ms: u64, attributes: &[u8], empty: Content) -> Self {
        let id_and_attributes = [&id.to_le_bytes(), attributes].concat();
        let head = HeadBuf::new(&Self::index_key(name), created_ms, &id_and_attributes);
        Self {
            entry: Handle::new(Entry::new(head.head(), empty, 0)),
        }
    }

    pub(super) fn of_entry(entry: &Entry) -> Self {
        Self {
            entry: Handle::new(entry.clone()),
        }
    }

    pub(super) fn index_key(name: &str) -> Vec<u8> {
        [&[BUCKET], name.as_bytes()].concat()
    }

    pub fn name(&self) -> &str {
        text(&self.entry.key()[KIND_BYTES..])
    }

    pub fn created_ms(&self) -> u64 {
        self.entry.head().modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        &self.entry.head().attributes()[ID_BYTES..]
    }

    /// The bucket's id, which is never used twice in a store.
    pub(crate) fn id(&self) -> u64 {
        Self::id_in(&self.entry)
    }

    /// The id of the bucket that has this entry.
    pub(crate) fn id_in(entry: &Entry) -> u64 {
        entry.head().attributes().get_u64_le()
    }

    /// The index key of an entry of this kind within the bucket.
    fn scoped(&self, kind: u8, rest: &[u8]) -> Vec<u8> {
        [&key::scope(kind, self.id()), rest].concat()
    }

    /// The index key of the object with this S3 key.
    pub(crate) fn object_key(&self, key: &str) -> Vec<u8> {
        self.scoped(OBJECT, key.as_bytes())
    }

    /// The index key of the upload with this S3 key and this id.
    pub(crate) fn upload_key(&self, key: &str, id: u64) -> Vec<u8> {
        self.scoped(UPLOAD, &Upload::position(key, id))
    }

    pub(crate) fn settings_key(&self) -> Vec<u8> {
        self.scoped(key::SETTINGS, &[])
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
    pub(crate) entry: Entry,
    pub content: Content,
}

impl Object {
    pub(crate) fn of_entry(entry: &Entry) -> Self {
        Self {
            entry: entry.clone(),
            content: entry.content().clone(),
        }
    }

    pub fn key(&self) -> &str {
        text(&self.entry.key()[SCOPE_BYTES..])
    }

    pub fn modified_ms(&self) -> u64 {
        self.entry.head().modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.entry.head().attributes()
    }
}

/// A multipart upload that has been neither completed nor aborted.
#[derive(Clone)]
pub struct Upload {
    pub(crate) entry: Entry,
}

impl Upload {
    pub(super) fn of_entry(entry: &Entry) -> Self {
        Self { entry: entry.clone() }
    }

    /// Where an upload comes in the list of its bucket's uploads.
    pub(super) fn position(key: &str, id: u64) -> Vec<u8> {
        [key.as_bytes(), &[0], &id.to_be_bytes()].concat()
    }

    /// The key of the object that the upload is to make.
    pub fn key(&self) -> &str {
        let index_key = self.entry.key();
        text(&index_key[SCOPE_BYTES..index_key.len() - UPLOAD_SUFFIX_BYTES])
    }

    /// The upload's id, which is never used twice in a store, and is larger for later uploads.
    pub fn id(&self) -> u64 {
        let index_key = self.entry.key();
        (&index_key[index_key.len() - ID_BYTES..]).get_u64()
    }

    pub fn created_ms(&self) -> u64 {
        self.entry.head().modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.entry.head().attributes()
    }

    /// The id of the upload's bucket, as keys have it.
    fn bucket_id(&self) -> &[u8] {
        &self.entry.key()[KIND_BYTES..SCOPE_BYTES]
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
    pub(crate) entry: Entry,
    pub content: Content,
}

impl Part {
    pub(super) fn of_entry(entry: &Entry) -> Self {
        Self {
            entry: entry.clone(),
            content: entry.content().clone(),
        }
    }

    pub fn number(&self) -> u16 {
        (&self.entry.key()[SCOPE_BYTES + ID_BYTES..]).get_u16()
    }

    pub fn modified_ms(&self) -> u64 {
        self.entry.head().modified_ms()
    }

    pub fn attributes(&self) -> &[u8] {
        self.entry.head().attributes()
    }
}

/// One version of a bucket's settings.
#[derive(Clone, Default)]
pub struct Settings {
    /// A bucket with the default settings has no entry for them.
    pub(crate) entry: Option<Handle>,
}

impl Settings {
    pub fn fields(&self) -> SettingsFields<'_> {
        self.entry.as_deref().map(settings_in).unwrap_or_default()
    }

    /// Whether both are one version of the settings. It compares none of their bytes.
    pub fn is_same_version(&self, other: &Self) -> bool {
        let identity = |settings: &Self| settings.entry.as_ref().map(|entry| entry.content().identity());
        identity(self) == identity(other)
    }
}
