//! What one client's bucket should hold, as a plain map.

use std::collections::BTreeMap;

use super::data::pattern;
use crate::{Content, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Bucket,
    Object(char),
    Upload(char),
    Part(char, u16),
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// Stored as the entry's time, and never used twice.
    pub label: u64,
    pub attribute_bytes: usize,
    /// The seed and the length of each pattern that the content is made of.
    pub pieces: Vec<(u64, usize)>,
}

impl Entry {
    pub fn attributes(&self) -> Vec<u8> {
        pattern(self.label, self.attribute_bytes)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let patterns = self.pieces.iter().map(|&(seed, bytes)| pattern(seed, bytes));
        let joined = patterns.reduce(|mut whole, piece| {
            whole.extend(piece);
            whole
        });
        joined.unwrap_or_default()
    }
}

pub type Map = BTreeMap<Name, Entry>;

pub struct Found {
    label: u64,
    attributes: Vec<u8>,
    pub content: Option<Content>,
}

pub fn list(snapshot: &Snapshot, bucket: &str) -> BTreeMap<Name, Found> {
    let mut listing = BTreeMap::new();
    let Some(bucket) = snapshot.bucket(bucket) else {
        return listing;
    };
    let mut add = |name, label, attributes: &[u8], content| {
        assert!(
            listing
                .insert(
                    name,
                    Found {
                        label,
                        attributes: attributes.to_vec(),
                        content
                    }
                )
                .is_none()
        );
    };
    add(Name::Bucket, bucket.created_ms(), bucket.attributes(), None);
    for object in snapshot.objects(&bucket, b"") {
        let name = Name::Object(object.key().parse().unwrap());
        add(
            name,
            object.modified_ms(),
            object.attributes(),
            Some(object.content.clone()),
        );
    }
    for upload in snapshot.uploads(&bucket, b"") {
        let key = upload.key().parse().unwrap();
        add(Name::Upload(key), upload.created_ms(), upload.attributes(), None);
        for part in snapshot.parts(&upload, 0) {
            add(
                Name::Part(key, part.number()),
                part.modified_ms(),
                part.attributes(),
                Some(part.content.clone()),
            );
        }
    }
    listing
}

#[derive(Clone, Default)]
pub struct Oracle {
    /// What has been acknowledged, or seen.
    pub certain: Map,
    /// What the bucket holds instead if a request that has no answer took effect.
    pub possible: Vec<Map>,
}

impl Oracle {
    /// Whatever a reader can see is durable. Anything else may still be on its way.
    pub fn observe(&mut self, listing: &BTreeMap<Name, Found>) {
        let agrees = |map: &Map| {
            map.keys().eq(listing.keys())
                && map.values().zip(listing.values()).all(|(entry, found)| {
                    let bytes = entry.pieces.iter().map(|&(_, bytes)| bytes as u64).sum::<u64>();
                    entry.label == found.label
                        && entry.attributes() == found.attributes
                        && bytes == found.content.as_ref().map_or(0, Content::bytes)
                })
        };
        if !agrees(&self.certain) {
            let Some(index) = self.possible.iter().position(agrees) else {
                let labels: Vec<_> = listing.iter().map(|(name, found)| (name, found.label)).collect();
                let summary = |map: &Map| map.iter().map(|(&name, entry)| (name, entry.label)).collect::<Vec<_>>();
                let allowed: Vec<_> = std::iter::once(&self.certain)
                    .chain(&self.possible)
                    .map(summary)
                    .collect();
                panic!("the store holds {labels:?}, which is none of {allowed:?}");
            };
            self.certain = std::mem::take(&mut self.possible).swap_remove(index);
        }
    }

    /// For a moment when no request is on its way.
    pub fn settle(&mut self, listing: &BTreeMap<Name, Found>) {
        self.observe(listing);
        self.possible.clear();
    }
}
