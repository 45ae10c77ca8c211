//! What the listings of keys share: prefixes, delimiters and pages. A page costs the same however many keys it passes
//! over.
//!
//! Invariants:
//! - A client's page has at most [`PAGE_MAX`] rows. A page refers to the index's entries without copying their keys.

use std::borrow::Cow;

use kantele_runtime::to_usize;
use percent_encoding::utf8_percent_encode;

use super::pacing::pace;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{ESCAPED_IN_PATH, Request};
use crate::protocol::xml::Xml;

pub const PAGE_MAX: usize = 1000;
/// How a continuation token starts, so that no client's XML parser takes it for a number or a boolean. The tokens of
/// earlier releases lack it, and never start so: base64 for URLs has no dot, and a bucket's name no capital.
pub const TOKEN_PREFIX: &str = "Next.";

/// The size of a page for which the client has asked for `wanted` entries, or has not said.
pub fn page_size(wanted: Option<u64>) -> usize {
    wanted.map_or(PAGE_MAX, to_usize).min(PAGE_MAX)
}

/// The request's continuation token without [`TOKEN_PREFIX`]. It is empty if there is none.
pub fn continuation(request: &Request) -> &str {
    let token = request.parameter("continuation-token").unwrap_or_default();
    token.strip_prefix(TOKEN_PREFIX).unwrap_or(token)
}

/// The position of the first key above `key`. Above the empty key, that is the start.
pub fn after(key: &str) -> Vec<u8> {
    if key.is_empty() {
        Vec::new()
    } else {
        [key.as_bytes(), &[0]].concat()
    }
}

/// A position behind every key that starts with `prefix`, since UTF-8 has no byte 0xff.
fn past(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

/// Which keys a listing is to have, and how it is to write them.
pub struct Query {
    pub prefix: String,
    pub delimiter: Option<String>,
    /// The most rows that the page may have.
    pub limit: usize,
    /// Whether keys are to be percent-encoded.
    escapes: bool,
}

pub struct Page<T> {
    pub entries: Vec<T>,
    /// The first entry under each common prefix, which stands for that prefix.
    pub folders: Vec<T>,
    /// The page's last key or common prefix, if more follow.
    pub next: Option<String>,
}

impl<T> Page<T> {
    pub fn rows(&self) -> usize {
        self.entries.len() + self.folders.len()
    }
}

impl Query {
    /// Reads a request's parameters. The one that limits the page is called `limit_name`.
    pub fn of(request: &Request, limit_name: &str) -> Result<Self> {
        let escapes = match request.parameter("encoding-type") {
            Some(encoding) if encoding.eq_ignore_ascii_case("url") => true,
            None | Some("") => false,
            Some(_) => return Code::InvalidArgument.fail("The only encoding-type is url"),
        };
        let delimiter = request.parameter("delimiter").filter(|delimiter| !delimiter.is_empty());
        Ok(Self {
            prefix: request.parameter("prefix").unwrap_or_default().into(),
            delimiter: delimiter.map(str::to_owned),
            limit: page_size(request.number(limit_name)?),
            escapes,
        })
    }

    /// A query for rows that are not written as XML.
    pub fn plain(prefix: String, delimiter: Option<String>, limit: usize) -> Self {
        Self {
            prefix,
            delimiter,
            limit,
            escapes: false,
        }
    }

    /// Keeps those of a sorted list that decide the page: the first of each common prefix, and one row beyond the limit.
    pub fn thin_out<T>(&self, sorted: &mut Vec<T>, key_of: fn(&T) -> &str) {
        sorted.dedup_by(|next, first| {
            let prefix = self.common_prefix(key_of(first));
            prefix.is_some_and(|prefix| key_of(next).starts_with(prefix))
        });
        sorted.truncate(self.limit + 1);
    }

    /// A key, a prefix or a marker in the encoding that the client has asked for.
    pub fn encoded<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.escapes {
            utf8_percent_encode(text, ESCAPED_IN_PATH).into()
        } else {
            text.into()
        }
    }

    /// The start of a key, up to and with the first delimiter behind the prefix, if there is one.
    fn common_prefix<'a>(&self, key: &'a str) -> Option<&'a str> {
        let delimiter = self.delimiter.as_deref()?;
        let rest = key.strip_prefix(&self.prefix)?;
        let end = self.prefix.len() + rest.find(delimiter)? + delimiter.len();
        Some(&key[..end])
    }

    /// The page behind `marker`, which the index puts at `from`. `seek` lists the index from a position on.
    pub async fn page<T, I: Iterator<Item = T>>(
        &self,
        marker: &str,
        from: Vec<u8>,
        seek: impl Fn(&[u8]) -> I,
        key_of: fn(&T) -> &str,
    ) -> Page<T> {
        let from = match self.common_prefix(marker) {
            // A prefix that the marker lies in is not above the marker, so it has been listed.
            Some(prefix) => past(prefix),
            None => from,
        };
        let mut entries = seek(from.as_slice().max(self.prefix.as_bytes()));
        let mut page = Page {
            entries: Vec::new(),
            folders: Vec::new(),
            next: None,
        };
        let mut last_of_full_page = None;
        while let Some(entry) = entries.next() {
            let key = key_of(&entry);
            if !key.starts_with(&self.prefix) {
                break;
            }
            let index = page.rows();
            if index == self.limit {
                page.next = last_of_full_page;
                break;
            }
            let common_prefix = self.common_prefix(key);
            if index + 1 == self.limit {
                last_of_full_page = Some(common_prefix.unwrap_or(key).to_owned());
            }
            match common_prefix {
                Some(prefix) => {
                    entries = seek(&past(prefix));
                    page.folders.push(entry);
                }
                None => page.entries.push(entry),
            }
            pace(index).await;
        }
        debug_assert!(page.rows() <= self.limit);
        page
    }

    /// Writes the fields that stand between a page's entries and its common prefixes.
    fn write_middle(&self, xml: &mut Xml, is_truncated: bool) {
        if let Some(delimiter) = &self.delimiter {
            xml.field("Delimiter", self.encoded(delimiter));
        }
        if self.escapes {
            xml.field("EncodingType", "url");
        }
        xml.field("IsTruncated", is_truncated);
    }

    /// Writes one of the `page.rows() + 1` rows of a page's document: its entries, by `write_entry`, then the fields
    /// that every listing has, and then its common prefixes.
    pub fn write_row<T>(
        &self,
        xml: &mut Xml,
        page: &Page<T>,
        index: usize,
        key_of: fn(&T) -> &str,
        write_entry: impl FnOnce(&mut Xml, &T) -> Result<()>,
    ) -> Result<()> {
        if let Some(entry) = page.entries.get(index) {
            return write_entry(xml, entry);
        }
        match index - page.entries.len() {
            0 => self.write_middle(xml, page.next.is_some()),
            folder_number => {
                let key = key_of(&page.folders[folder_number - 1]);
                let prefix = self.common_prefix(key).expect("a folder's entry has a common prefix");
                xml.open("CommonPrefixes")
                    .field("Prefix", self.encoded(prefix))
                    .close("CommonPrefixes");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeSet;
    use std::ops::Range;

    use super::super::pacing::{ENTRIES_PER_SLICE, run_observed};
    use super::*;

    fn query(prefix: &str, delimiter: &str, limit: usize) -> Query {
        Query::plain(prefix.into(), (!delimiter.is_empty()).then(|| delimiter.into()), limit)
    }

    fn random_text(random: &mut fastrand::Rng, lengths: Range<usize>) -> String {
        let length = random.usize(lengths);
        let character = |_| random.choice(['a', '/', '+', '\0', 'é']).unwrap();
        (0..length).map(character).collect()
    }

    /// What a listing says for a key: the key, its common prefix, or nothing.
    fn listed_name(key: &str, prefix: &str, delimiter: &str) -> Option<String> {
        let rest = key.strip_prefix(prefix)?;
        match rest.split_once(delimiter) {
            Some((folder, _)) if !delimiter.is_empty() => Some(format!("{prefix}{folder}{delimiter}")),
            _ => Some(key.into()),
        }
    }

    fn list_in_pages(query: &Query, keys: &BTreeSet<String>) -> Vec<String> {
        let seek = |from: &[u8]| {
            let below = keys.iter().filter(|key| key.as_bytes() < from).count();
            keys.iter().skip(below).cloned()
        };
        let mut listed = Vec::new();
        let mut next = Some(String::new());
        while let Some(marker) = next {
            let page = run_observed(query.page(&marker, after(&marker), seek, String::as_str), || {});
            let mut names = BTreeSet::from_iter(page.entries);
            for folder in &page.folders {
                names.insert(query.common_prefix(folder).unwrap().into());
            }
            assert!(names.len() == query.limit || page.next.is_none());
            listed.extend(names);
            next = page.next;
        }
        listed
    }

    #[test]
    fn pages_add_up_to_the_plain_listing() {
        let mut random = fastrand::Rng::with_seed(6);
        for limit in (1..=4).cycle().take(2000) {
            let keys: BTreeSet<String> = (0..40).map(|_| random_text(&mut random, 1..5)).collect();
            let prefix = random_text(&mut random, 0..2);
            let delimiter = random_text(&mut random, 0..3);
            let names = keys.iter().filter_map(|key| listed_name(key, &prefix, &delimiter));
            let expected = BTreeSet::from_iter(names);

            let listed = list_in_pages(&query(&prefix, &delimiter, limit), &keys);
            assert_eq!(listed, Vec::from_iter(expected), "{prefix:?} {delimiter:?}");
        }
    }

    /// 10,000 folders with a million keys each.
    const MANY_KEYS: u64 = 10_000_000_000;

    fn one_of_many_keys(index: u64) -> String {
        format!("{:04}/{:06}", index / 1_000_000, index % 1_000_000)
    }

    /// The index of the first of the many keys that is not below `from`.
    fn bisect(from: &[u8]) -> u64 {
        let mut candidates = 0..MANY_KEYS;
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            if one_of_many_keys(middle).as_bytes() < from {
                candidates.start = middle + 1;
            } else {
                candidates.end = middle;
            }
        }
        candidates.start
    }

    #[test]
    fn a_page_costs_the_same_among_billions_of_keys_and_lets_others_run() {
        let visited = Cell::new(0);
        let seek = |from: &[u8]| {
            (bisect(from)..MANY_KEYS)
                .inspect(|_| visited.update(|count| count + 1))
                .map(one_of_many_keys)
        };
        let marker = "5000/500000";
        for (prefix, delimiter, last) in [("", "/", "6000/"), ("5000/", "", "5000/501000")] {
            let query = query(prefix, delimiter, PAGE_MAX);
            let mut yields = 0;
            let page = run_observed(query.page(marker, after(marker), seek, String::as_str), || yields += 1);
            assert_eq!(page.next.as_deref(), Some(last));
            assert_eq!(visited.take(), PAGE_MAX + 1);
            assert_eq!(yields, PAGE_MAX / ENTRIES_PER_SLICE);
        }
    }
}
