//! Reading and checking the tags of an object or a bucket.

use serde::Deserialize;

use super::bounded_list::BoundedList;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{Request, parse_query};
use crate::protocol::xml;

const OBJECT_TAGS_MAX: usize = 10;
const BUCKET_TAGS_MAX: usize = 50;
const KEY_CHARACTERS_MAX: usize = 128;
const VALUE_CHARACTERS_MAX: usize = 256;

const _: () = assert!(
    OBJECT_TAGS_MAX <= BUCKET_TAGS_MAX,
    "a `TagSet` is bounded by the larger"
);

/// The keys and values of tags.
pub type Tags = Vec<(String, String)>;

/// Tags as a document gives them, not checked yet.
#[derive(Default, Deserialize)]
pub struct TagSet {
    #[serde(default, rename = "Tag")]
    tags: BoundedList<Tag, BUCKET_TAGS_MAX>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

impl TagSet {
    pub fn for_object(self) -> Result<Tags> {
        checked(self.into_pairs(), OBJECT_TAGS_MAX)
    }

    pub fn for_bucket(self) -> Result<Tags> {
        checked(self.into_pairs(), BUCKET_TAGS_MAX)
    }

    fn into_pairs(self) -> Tags {
        self.tags.0.into_iter().map(|tag| (tag.key, tag.value)).collect()
    }
}

/// The tags that a request gives an object in `x-amz-tagging`.
pub fn from_header(request: &Request) -> Result<Tags> {
    let header = request.header("x-amz-tagging").unwrap_or_default();
    checked(parse_query(header)?, OBJECT_TAGS_MAX)
}

/// Returns the tags sorted by key, if they are within the limits.
fn checked(mut tags: Tags, count_max: usize) -> Result<Tags> {
    if tags.len() > count_max {
        return Code::InvalidTag.fail(format!("There may be {count_max} tags"));
    }
    if !tags.iter().all(|(key, value)| has_allowed_lengths(key, value)) {
        return Code::InvalidTag.fail(format!(
            "A tag's key has 1 to {KEY_CHARACTERS_MAX} characters, and its value up to {VALUE_CHARACTERS_MAX}"
        ));
    }
    let is_legal = |(key, value): &(String, String)| xml::is_legal(key) && xml::is_legal(value);
    if !tags.iter().all(is_legal) {
        return Code::InvalidTag.fail("A tag has a character that XML cannot carry");
    }
    tags.sort();
    if !tags.is_sorted_by(|(before, _), (after, _)| before < after) {
        return Code::InvalidTag.fail("Two tags have the same key");
    }
    Ok(tags)
}

fn has_allowed_lengths(key: &str, value: &str) -> bool {
    let is_within = |text: &str, characters_max| text.chars().nth(characters_max).is_none();
    !key.is_empty() && is_within(key, KEY_CHARACTERS_MAX) && is_within(value, VALUE_CHARACTERS_MAX)
}
