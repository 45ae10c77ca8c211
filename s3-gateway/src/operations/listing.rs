//! What all listings share: prefixes, delimiters and pages. A page costs the same however many keys it passes over.

use std::borrow::Cow;

use kantele_runtime::{to_usize, yield_now};
use percent_encoding::utf8_percent_encode;

use crate::error::{Code, Result};
use crate::request::{ESCAPED_IN_PATH, Request};
use crate::xml::Xml;

pub const PAGE_MAX: usize = 1000;
const ENTRIES_PER_SLICE: usize = 100;

pub struct Query<'a> {
    pub prefix: &'a str,
    delimiter: Option<&'a str>,
    pub limit: usize,
    escapes: bool,
}

pub struct Page<T> {
    pub entries: Vec<T>,
    pub prefixes: Vec<String>,
    /// The last key or prefix, if more follow.
    pub next: Option<String>,
}

/// Sorts behind every key that starts with `prefix`, since UTF-8 has no byte 0xff.
fn past(prefix: &str) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

/// The first key above `key`.
pub fn after(key: &str) -> Vec<u8> {
    if key.is_empty() { Vec::new() } else { [key.as_bytes(), &[0]].concat() }
}

pub async fn pace(count: usize) {
    if count % ENTRIES_PER_SLICE == ENTRIES_PER_SLICE - 1 {
        yield_now().await;
    }
}

impl<'a> Query<'a> {
    pub fn of(request: &'a Request, limit_name: &str) -> Result<Self> {
        let escapes = match request.parameter("encoding-type") {
            Some(encoding) if encoding.eq_ignore_ascii_case("url") => true,
            None | Some("") => false,
            Some(_) => return Code::InvalidArgument.fail("The only encoding-type is url"),
        };
        Ok(Self {
            prefix: request.parameter("prefix").unwrap_or_default(),
            delimiter: request.parameter("delimiter").filter(|delimiter| !delimiter.is_empty()),
            limit: request.number(limit_name)?.map_or(PAGE_MAX, to_usize).min(PAGE_MAX),
            escapes,
        })
    }

    pub fn encoded<'b>(&self, text: &'b str) -> Cow<'b, str> {
        if self.escapes { utf8_percent_encode(text, ESCAPED_IN_PATH).into() } else { text.into() }
    }

    fn common_prefix<'b>(&self, key: &'b str) -> Option<&'b str> {
        let (delimiter, rest) = (self.delimiter?, key.strip_prefix(self.prefix)?);
        Some(&key[..self.prefix.len() + rest.find(delimiter)? + delimiter.len()])
    }

    /// The page behind `marker`, which the index puts at `from`. `seek` lists the index from a position on.
    pub async fn page<T, I: Iterator<Item = T>>(
        &self,
        marker: &str,
        from: Vec<u8>,
        seek: impl Fn(&[u8]) -> I,
        key: fn(&T) -> &str,
    ) -> Page<T> {
        // A prefix that the marker lies in is not above the marker, so it has been listed.
        let from = self.common_prefix(marker).map_or(from, past);
        let mut entries = seek(from.as_slice().max(self.prefix.as_bytes()));
        let (mut page, mut last) = (Page { entries: Vec::new(), prefixes: Vec::new(), next: None }, None);
        for count in 0.. {
            let Some(entry) = entries.next().filter(|entry| key(entry).starts_with(self.prefix)) else { break };
            if count == self.limit {
                page.next = last;
                break;
            }
            let prefix = self.common_prefix(key(&entry));
            last = (count + 1 == self.limit).then(|| prefix.unwrap_or(key(&entry)).to_owned());
            match prefix {
                Some(prefix) => {
                    entries = seek(&past(prefix));
                    page.prefixes.push(prefix.to_owned());
                }
                None => page.entries.push(entry),
            }
            pace(count).await;
        }
        page
    }

    /// The fields that every listing has, but for the prefix.
    pub fn finish<'b, T>(&self, document: &'b mut Xml, page: &Page<T>) -> &'b mut Xml {
        document.optional("Delimiter", self.delimiter.map(|delimiter| self.encoded(delimiter)));
        document.optional("EncodingType", self.escapes.then_some("url")).field("IsTruncated", page.next.is_some());
        page.prefixes.iter().fold(document, |xml, prefix| {
            xml.element("CommonPrefixes", |xml| xml.field("Prefix", self.encoded(prefix)))
        })
    }
}
