//! A bucket's lifecycle rules as they are stored, and what they say about an object or an upload.
//!
//! The stored rules follow each other in postcard's wire format, and are read in place: an answer to a GET has to
//! look at all of them. So the order of the fields and variants here is part of the store's format.

use serde::{Deserialize, Serialize};

use crate::protocol::error::{Code, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rule<'a> {
    pub id: &'a str,
    pub is_enabled: bool,
    #[serde(borrow)]
    pub filter: Filter<'a>,
    pub expiry: Option<Expiry>,
    /// After how many days an upload that has not been completed is aborted.
    pub abort_days: Option<u32>,
    /// These two are about old versions, which no bucket has. They are kept only to be given back.
    pub noncurrent_days: Option<u32>,
    pub newer_noncurrent_versions: Option<u32>,
}

/// What a rule applies to. All of the conditions must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Filter<'a> {
    pub form: FilterForm,
    pub prefix: Option<&'a str>,
    #[serde(borrow)]
    pub tags: Vec<(&'a str, &'a str)>,
    pub larger_than: Option<u64>,
    pub smaller_than: Option<u64>,
}

/// How a client wrote a filter, so that it gets the same document back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum FilterForm {
    /// A `Prefix` in the rule itself.
    Bare,
    #[default]
    Filter,
    And,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Expiry {
    Days(u32),
    /// In milliseconds since 1970.
    Date(u64),
    /// It is about delete markers, which no bucket has.
    DeleteMarker(bool),
}

/// What a filter asks about an object.
pub struct Subject<'a> {
    pub key: &'a str,
    pub bytes: u64,
    pub tags: &'a [(String, String)],
}

/// The length of the days that rules count in. It is 24 hours, unless someone is trying rules out.
#[derive(Clone, Copy)]
pub struct Day {
    pub ms: u64,
}

impl Day {
    pub const REAL: Self = Self { ms: 86_400_000 };

    /// The first midnight that is at least so many days after a time, as S3 counts.
    pub fn midnight_after(self, time_ms: u64, days: u32) -> u64 {
        let day_number = time_ms.div_ceil(self.ms).saturating_add(days.into());
        day_number.saturating_mul(self.ms)
    }
}

impl Filter<'_> {
    pub fn covers_key(&self, key: &str) -> bool {
        self.prefix.is_none_or(|prefix| key.starts_with(prefix))
    }

    pub fn covers(&self, subject: &Subject<'_>) -> bool {
        let has_tag = |(key, value): &(&str, &str)| subject.tags.iter().any(|own| own.0 == *key && own.1 == *value);
        self.covers_key(subject.key)
            && self.larger_than.is_none_or(|bytes| subject.bytes > bytes)
            && self.smaller_than.is_none_or(|bytes| subject.bytes < bytes)
            && self.tags.iter().all(has_tag)
    }
}

impl Rule<'_> {
    pub fn expires_objects(&self) -> bool {
        self.is_enabled && matches!(self.expiry, Some(Expiry::Days(_) | Expiry::Date(_)))
    }

    /// When this rule deletes an object that was written at this time, if it does.
    pub fn expiry_ms(&self, subject: &Subject<'_>, written_ms: u64, day: Day) -> Option<u64> {
        if !self.is_enabled || !self.filter.covers(subject) {
            return None;
        }
        match self.expiry? {
            Expiry::Days(days) => Some(day.midnight_after(written_ms, days)),
            Expiry::Date(date_ms) => Some(date_ms),
            Expiry::DeleteMarker(_) => None,
        }
    }

    /// When this rule aborts an upload to this key that began at this time, if it does.
    pub fn abort_ms(&self, key: &str, began_ms: u64, day: Day) -> Option<u64> {
        let days = self
            .abort_days
            .filter(|_| self.is_enabled && self.filter.covers_key(key))?;
        Some(day.midnight_after(began_ms, days))
    }

    /// Appends the rule to stored rules.
    pub fn encode(&self, stored: Vec<u8>) -> Vec<u8> {
        postcard::to_extend(self, stored).expect("a vector takes any rule")
    }
}

/// Takes the first of a bucket's stored rules. After one that is malformed, nothing is left.
pub fn take_rule<'a>(stored: &mut &'a [u8]) -> Result<Rule<'a>> {
    let Ok((rule, rest)) = postcard::take_from_bytes(std::mem::take(stored)) else {
        return Code::InternalError.fail("The stored lifecycle rules are malformed");
    };
    *stored = rest;
    Ok(rule)
}

/// A bucket's stored rules, one at a time.
pub fn decode(mut stored: &[u8]) -> impl Iterator<Item = Result<Rule<'_>>> {
    std::iter::from_fn(move || (!stored.is_empty()).then(|| take_rule(&mut stored)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Day = Day::REAL;

    fn rule() -> Rule<'static> {
        Rule {
            id: "id",
            is_enabled: true,
            filter: Filter {
                form: FilterForm::And,
                prefix: Some("a/"),
                tags: vec![("k", "v")],
                larger_than: Some(10),
                smaller_than: Some(300),
            },
            expiry: Some(Expiry::Days(3)),
            abort_days: Some(7),
            ..Rule::default()
        }
    }

    #[test]
    fn the_stored_bytes_are_those_of_the_format() {
        let bytes = b"\x02id\x01\x02\x01\x02a/\x01\x01k\x01v\x01\x0a\x01\xac\x02\x01\x00\x03\x01\x07\x00\x00";
        assert_eq!(rule().encode(Vec::new()), bytes);
        let twice = bytes.repeat(2);
        assert_eq!(decode(&twice).collect::<Result<Vec<_>>>().unwrap(), [rule(), rule()]);
        for end in 1..bytes.len() {
            assert_eq!(decode(&bytes[..end]).filter(Result::is_err).count(), 1);
        }
    }

    #[test]
    fn an_object_expires_at_the_next_midnight_if_it_meets_every_condition() {
        let tags = [("k".into(), "v".into()), ("other".into(), "".into())];
        let expiry = |key, bytes, tags| rule().expiry_ms(&Subject { key, bytes, tags }, 10 * DAY.ms + 1, DAY);
        assert_eq!(expiry("a/b", 11, &tags), Some(14 * DAY.ms));
        assert_eq!(expiry("b/a/", 11, &tags), None);
        assert_eq!(expiry("a/b", 10, &tags), None);
        assert_eq!(expiry("a/b", 300, &tags), None);
        assert_eq!(expiry("a/b", 11, &tags[1..]), None);
        assert_eq!(DAY.midnight_after(u64::MAX, u32::MAX), u64::MAX);
    }
}
