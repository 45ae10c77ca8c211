//! All of an entry but its content.

use std::borrow::Borrow;
use std::cmp::Ordering;

use bytes::{Buf, BufMut};

use super::codec::{Malformed, narrow, take};
use super::key;

const KEY_LENGTH_BYTES: usize = 2;
const TIME_BYTES: usize = 8;

/// An entry's key, time and attributes in one allocation, in their on-disk form. Heads compare by their keys alone.
#[derive(Clone, Debug)]
pub struct Head(triomphe::Arc<[u8]>);

impl Head {
    pub fn new(key: &[u8], modified_ms: u64, attributes: &[u8]) -> Self {
        debug_assert!(key::is_well_formed(key, attributes));
        let key_bytes: u16 = narrow(key.len());
        let fields = [&key_bytes.to_le_bytes(), key, &modified_ms.to_le_bytes(), attributes];
        Self(fields.concat().into())
    }

    /// A copy that ends behind the key. It is only for comparing: it has no time and no attributes to ask for.
    pub fn key_only(&self) -> Self {
        Self(self.0[..self.key_end()].into())
    }

    /// Whether [`Head::key_only`] made this head.
    pub fn is_key_only(&self) -> bool {
        self.bytes() == self.key_end()
    }

    /// The offset of the first byte behind the key.
    fn key_end(&self) -> usize {
        KEY_LENGTH_BYTES + usize::from(u16::from_le_bytes([self.0[0], self.0[1]]))
    }

    pub fn key(&self) -> &[u8] {
        &self.0[KEY_LENGTH_BYTES..self.key_end()]
    }

    pub fn modified_ms(&self) -> u64 {
        (&self.0[self.key_end()..]).get_u64_le()
    }

    pub fn attributes(&self) -> &[u8] {
        &self.0[self.key_end() + TIME_BYTES..]
    }

    /// Whether both heads are clones of one. Each write makes a new head, so this tells a key's versions apart.
    pub fn is_same_version(&self, other: &Self) -> bool {
        triomphe::Arc::ptr_eq(&self.0, &other.0)
    }

    /// The size of the key, the time and the attributes together.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// What [`Head::bytes`] is for a key and attributes of these sizes.
    pub fn bytes_for(key_bytes: usize, attribute_bytes: usize) -> usize {
        KEY_LENGTH_BYTES + key_bytes + TIME_BYTES + attribute_bytes
    }

    pub(super) fn encoded_bytes(&self) -> usize {
        size_of::<u32>() + self.bytes()
    }

    pub(super) fn encode(&self, output: &mut Vec<u8>) {
        debug_assert!(!self.is_key_only());
        output.put_u32_le(narrow(self.bytes()));
        output.put_slice(&self.0);
    }

    pub(super) fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let bytes = input.try_get_u32_le()? as usize;
        let head = Self(take(input, bytes)?.into());
        let is_whole = bytes >= KEY_LENGTH_BYTES && bytes >= head.key_end() + TIME_BYTES;
        if !is_whole || !key::is_well_formed(head.key(), head.attributes()) {
            return Err(Malformed("an entry has no valid key"));
        }
        Ok(head)
    }
}

impl Borrow<[u8]> for Head {
    fn borrow(&self) -> &[u8] {
        self.key()
    }
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(other.key())
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Head {}
