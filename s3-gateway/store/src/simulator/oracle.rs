//! What one client's bucket should hold, as a plain map.
//!
//! Invariants:
//! - The bucket holds `certain`, or one of `possible`, but for the objects in `undecided`.
//! - `possible` and `undecided` are empty while no request is on its way.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::data::pattern;
use super::ledger::Footprint;
use crate::{Content, Snapshot};

/// An entry of the bucket. Keys are single characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Bucket,
    Object(char),
    Upload(char),
    Part(char, u16),
}

/// What one upload wrote: a pattern.
#[derive(Clone, Debug)]
pub struct Piece {
    pub seed: u64,
    pub bytes: usize,
    pub _footprint: Rc<Footprint>,
    /// Present in a copy, which shares the rest with its source.
    pub _copy_footprint: Option<Rc<Footprint>>,
}

/// One version of an entry, as the client made it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Stored as the entry's time, and never used twice.
    pub label: u64,
    pub attribute_bytes: usize,
    pub pieces: Vec<Piece>,
    pub _footprint: Rc<Footprint>,
}

impl Entry {
    pub fn attributes(&self) -> Vec<u8> {
        pattern(self.label, self.attribute_bytes)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for piece in &self.pieces {
            bytes.extend(pattern(piece.seed, piece.bytes));
        }
        bytes
    }

    fn agrees_with(&self, found: &Found) -> bool {
        let own_bytes: usize = self.pieces.iter().map(|piece| piece.bytes).sum();
        let found_bytes = found.content.as_ref().map_or(0, Content::bytes);
        self.label == found.label && own_bytes as u64 == found_bytes && self.attributes() == found.attributes
    }
}

pub type Map = BTreeMap<Name, Entry>;

/// Makes a map hold `entry` under this name, or nothing.
pub fn set(map: &mut Map, name: Name, entry: Option<Entry>) {
    match entry {
        Some(entry) => map.insert(name, entry),
        None => map.remove(&name),
    };
}

/// An entry as the store has it.
pub struct Found {
    label: u64,
    attributes: Vec<u8>,
    pub content: Option<Content>,
}

pub type Listing = BTreeMap<Name, Found>;

/// Everything that the store has in one bucket.
pub fn list(snapshot: &Snapshot, bucket: &str) -> Listing {
    let mut listing = Listing::new();
    let Some(bucket) = snapshot.bucket(bucket) else {
        return listing;
    };
    let mut add = |name, label, attributes: &[u8], content: Option<&Content>| {
        let found = Found {
            label,
            attributes: attributes.to_vec(),
            content: content.cloned(),
        };
        let earlier = listing.insert(name, found);
        assert!(earlier.is_none(), "{name:?} is there twice");
    };
    add(Name::Bucket, bucket.created_ms(), bucket.attributes(), None);
    for object in snapshot.objects(&bucket, b"") {
        let name = Name::Object(object.key().parse().unwrap());
        add(name, object.modified_ms(), object.attributes(), Some(&object.content));
    }
    for upload in snapshot.uploads(&bucket, b"") {
        let key = upload.key().parse().unwrap();
        add(Name::Upload(key), upload.created_ms(), upload.attributes(), None);
        for part in snapshot.parts(&upload, 0) {
            let name = Name::Part(key, part.number());
            add(name, part.modified_ms(), part.attributes(), Some(&part.content));
        }
    }

    let is_object = |name: &&Name| matches!(name, Name::Object(_));
    let contents = listing.values().filter_map(|found| found.content.as_ref());
    let usage = snapshot.usage(&bucket);
    assert_eq!(usage.objects, listing.keys().filter(is_object).count() as u64);
    assert_eq!(usage.bytes, contents.map(Content::bytes).sum());
    listing
}

fn agrees(map: &Map, listing: &Listing) -> bool {
    let mut pairs = map.values().zip(listing.values());
    map.keys().eq(listing.keys()) && pairs.all(|(entry, found)| entry.agrees_with(found))
}

fn labels(map: &Map) -> Vec<(Name, u64)> {
    map.iter().map(|(&name, entry)| (name, entry.label)).collect()
}

/// What a bucket holds if changes that have no answer took effect.
#[derive(Clone)]
pub struct Possibility {
    pub map: Map,
    /// How many changes of a list have been decided by then. It is 1 for any other request.
    pub changes_decided: usize,
}

#[derive(Clone, Default)]
pub struct Oracle {
    /// What has been acknowledged, or seen.
    pub certain: Map,
    pub possible: Vec<Possibility>,
    /// The objects of a burst whose requests have no answer, as each is if its request took effect. Any of them may.
    pub undecided: BTreeMap<Name, Option<Entry>>,
}

impl Oracle {
    /// Notes that one change is on its way, which leads to one of these maps.
    pub fn allow(&mut self, maps: impl IntoIterator<Item = Map>) {
        let possibility = |map| Possibility {
            map,
            changes_decided: 1,
        };
        self.possible = maps.into_iter().map(possibility).collect();
    }

    /// Notes that the store has acknowledged the one request that was on its way.
    pub fn acknowledge(&mut self, map: Map) {
        self.certain = map;
        self.possible.clear();
    }

    /// Checks a listing, and learns from it. Whatever a reader can see is durable; the rest may still be on its way.
    pub fn observe(&mut self, listing: &Listing) {
        for (&name, entry) in &self.undecided {
            let seen_label = listing.get(&name).map(|found| found.label);
            if seen_label == entry.as_ref().map(|entry| entry.label) {
                set(&mut self.certain, name, entry.clone());
            }
        }
        if agrees(&self.certain, listing) {
            return;
        }
        let agreeing = self.possible.iter().filter(|one| agrees(&one.map, listing));
        let Some(seen) = agreeing.min_by_key(|one| one.changes_decided).cloned() else {
            let held: Vec<_> = listing.iter().map(|(name, found)| (name, found.label)).collect();
            let certain = labels(&self.certain);
            let possible: Vec<_> = self.possible.iter().map(|one| labels(&one.map)).collect();
            panic!("the store holds {held:?}, which is neither {certain:?} nor any of {possible:?}");
        };
        // The rest of a list may still follow.
        self.possible.retain(|one| one.changes_decided > seen.changes_decided);
        self.certain = seen.map;
    }

    /// Checks a listing from a moment when no request is on its way. What it does not show has not happened.
    pub fn settle(&mut self, listing: &Listing) {
        self.observe(listing);
        self.possible.clear();
        self.undecided.clear();
    }
}
