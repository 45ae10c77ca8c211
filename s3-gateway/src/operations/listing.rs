//! What all listings share: prefixes, delimiters and pages. A page costs the same however many keys it passes over.

use std::borrow::Cow;

use kantele_runtime::{to_usize, yield_now};
use percent_encoding::utf8_percent_encode;

use crate::protocol::error::{Code, Result};
use crate::protocol::request::{ESCAPED_IN_PATH, Request};
use crate::protocol::xml::Xml;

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
    if key.is_empty() {
        Vec::new()
    } else {
        [key.as_bytes(), &[0]].concat()
    }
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
        if self.escapes {
            utf8_percent_encode(text, ESCAPED_IN_PATH).into()
        } else {
            text.into()
        }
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
        let (mut page, mut last) = (
            Page {
                entries: Vec::new(),
                prefixes: Vec::new(),
                next: None,
            },
            None,
        );
        for count in 0.. {
            let Some(entry) = entries.next().filter(|entry| key(entry).starts_with(self.prefix)) else {
                break;
            };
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
        document
            .optional("EncodingType", self.escapes.then_some("url"))
            .field("IsTruncated", page.next.is_some());
        page.prefixes.iter().fold(document, |xml, prefix| {
            xml.element("CommonPrefixes", |xml| xml.field("Prefix", self.encoded(prefix)))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeSet;
    use std::task::{Context, Poll, Waker};

    use super::*;

    /// Also returns how often it let other tasks run.
    fn run<T>(future: impl Future<Output = T>) -> (T, usize) {
        let mut future = std::pin::pin!(future);
        let poll = |yields| match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Some((output, yields)),
            Poll::Pending => None,
        };
        (0..).find_map(poll).unwrap()
    }

    #[test]
    fn pages_add_up_to_the_plain_listing() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut text = |lengths| -> String {
            (0..random.usize(lengths))
                .map(|_| random.choice(['a', '/', '+', '\0', 'é']).unwrap())
                .collect()
        };
        for limit in (1..=4).cycle().take(2000) {
            let keys: BTreeSet<String> = (0..40).map(|_| text(1..5)).collect();
            let (prefix, delimiter) = (text(0..2), Some(text(0..3)).filter(|delimiter| !delimiter.is_empty()));
            let rolled_up = |key: &String| {
                let rest = key.strip_prefix(&prefix)?;
                let split = delimiter
                    .as_ref()
                    .and_then(|delimiter| Some((rest.split_once(delimiter)?.0, delimiter)));
                Some(split.map_or(key.clone(), |(folder, delimiter)| {
                    format!("{prefix}{folder}{delimiter}")
                }))
            };
            let expected: BTreeSet<String> = keys.iter().filter_map(rolled_up).collect();

            let query = Query {
                prefix: &prefix,
                delimiter: delimiter.as_deref(),
                limit,
                escapes: false,
            };
            let seek = |from: &[u8]| {
                keys.iter()
                    .skip(keys.iter().filter(|key| key.as_bytes() < from).count())
                    .cloned()
            };
            let (mut listed, mut next) = (Vec::new(), Some(String::new()));
            while let Some(marker) = next {
                let page = run(query.page(&marker, after(&marker), seek, String::as_str)).0;
                let names: BTreeSet<String> = page.entries.into_iter().chain(page.prefixes).collect();
                assert!(names.len() == limit || page.next.is_none());
                listed.extend(names);
                next = page.next;
            }
            assert_eq!(listed, Vec::from_iter(expected), "{prefix:?} {delimiter:?}");
        }
    }

    #[test]
    fn a_page_costs_the_same_among_billions_of_keys_and_lets_others_run() {
        // 10,000 folders with a million keys each.
        const KEYS: u64 = 10_000_000_000;
        let (key, visited) = (
            |index: u64| format!("{:04}/{:06}", index / 1_000_000, index % 1_000_000),
            Cell::new(0),
        );
        let seek = |from: &[u8]| {
            let is_below = |index: u64| key(index).as_bytes() < from;
            let step = |first: u64, by: u64| {
                if is_below((first + by).min(KEYS) - 1) {
                    first + by
                } else {
                    first
                }
            };
            let first = (0..34).rev().map(|bit| 1 << bit).fold(0, step);
            (first..KEYS).inspect(|_| visited.set(visited.get() + 1)).map(key)
        };
        for (prefix, delimiter, last) in [("", Some("/"), "6000/"), ("5000/", None, "5000/501000")] {
            let query = Query {
                prefix,
                delimiter,
                limit: PAGE_MAX,
                escapes: false,
            };
            let (page, yields) = run(query.page("5000/500000", after("5000/500000"), seek, String::as_str));
            assert_eq!((page.next.as_deref(), visited.take()), (Some(last), PAGE_MAX + 1));
            assert_eq!(yields, PAGE_MAX / ENTRIES_PER_SLICE);
        }
    }
}
