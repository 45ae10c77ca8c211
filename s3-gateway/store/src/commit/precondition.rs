//! What a key must hold for a change to go ahead.

use std::ops::RangeInclusive;

use crate::error::Error;
use crate::index::Object;

/// A statement about the object that a key has at the moment when a change is decided.
///
/// A statement about an object's size, time or attributes is false where the key has no object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Precondition {
    /// The key has an object.
    Exists,
    /// The object has exactly this many bytes.
    Bytes(u64),
    /// The object's time lies in this range.
    ModifiedMs(RangeInclusive<u64>),
    /// The object's attributes start with these bytes. The store does not interpret attributes, so a caller that
    /// wants to name versions puts its name for each, such as an ETag, first.
    AttributesStartWith(Vec<u8>),
    /// The statement is false.
    Not(Box<Self>),
    /// Each of the statements is true. This holds if there are none.
    All(Vec<Self>),
    /// At least one of the statements is true. This fails if there are none.
    Any(Vec<Self>),
}

impl Precondition {
    /// Fails as a change with this precondition would, on a key that has this object or none.
    pub fn require(&self, current: Option<&Object>) -> Result<(), Error> {
        if self.holds(current) {
            return Ok(());
        }
        Err(Error::ConditionFailed {
            object_exists: current.is_some(),
        })
    }

    /// Whether the statement is true of a key that has this object, or none.
    pub fn holds(&self, current: Option<&Object>) -> bool {
        match self {
            Self::Exists => current.is_some(),
            Self::Bytes(bytes) => current.is_some_and(|object| object.content.bytes() == *bytes),
            Self::ModifiedMs(range) => current.is_some_and(|object| range.contains(&object.modified_ms())),
            Self::AttributesStartWith(start) => current.is_some_and(|object| object.attributes().starts_with(start)),
            Self::Not(statement) => !statement.holds(current),
            Self::All(statements) => statements.iter().all(|statement| statement.holds(current)),
            Self::Any(statements) => statements.iter().any(|statement| statement.holds(current)),
        }
    }
}

impl std::ops::Not for Precondition {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(Box::new(self))
    }
}
