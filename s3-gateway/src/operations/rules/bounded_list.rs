//! A list in a request's document, whose memory does not grow with the number of entries that a client sends.

use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};

/// The first `MAX + 1` entries of a list, which is enough to tell that it is too long. The rest are only parsed.
pub struct BoundedList<T, const MAX: usize>(pub Vec<T>);

impl<T, const MAX: usize> Default for BoundedList<T, MAX> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for BoundedList<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T, const MAX: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for ListVisitor<T, MAX> {
    type Value = BoundedList<T, MAX>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = sequence.next_element()? {
            if entries.len() <= MAX {
                entries.push(entry);
            }
        }
        entries.shrink_to_fit();
        Ok(BoundedList(entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::xml;

    #[derive(Deserialize)]
    struct Numbers {
        number: BoundedList<u32, 2>,
    }

    fn parse(entries: &str) -> Option<Vec<u32>> {
        let numbers: Numbers = xml::parse(format!("<a>{entries}</a>").as_bytes()).ok()?;
        Some(numbers.number.0)
    }

    #[test]
    fn one_entry_too_many_is_kept_and_the_rest_are_still_checked() {
        let many = "<number>7</number>".repeat(100);
        assert_eq!(parse(&many), Some(vec![7; 3]));
        assert_eq!(parse(&format!("{many}<number>seven</number>")), None);
    }
}
