//! All of an entry but its content.

use bytes::{Buf, BufMut};

use super::codec::{Malformed, narrow, take};
use super::key;

const KEY_LENGTH_BYTES: usize = 2;
const TIME_BYTES: usize = 8;

/// An entry's key, time and attributes, in their on-disk form. Heads are equal if all three are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head<'a>(&'a [u8]);

/// A head that owns its bytes.
#[derive(Clone, Debug)]
pub struct HeadBuf(Vec<u8>);

impl HeadBuf {
    pub fn new(key: &[u8], modified_ms: u64, attributes: &[u8]) -> Self {
        debug_assert!(key::is_well_formed(key, attributes));
        let key_bytes: u16 = narrow(key.len());
        let fields = [&key_bytes.to_le_bytes(), key, &modified_ms.to_le_bytes(), attributes];
        Self(fields.concat())
    }

    pub fn head(&self) -> Head<'_> {
        Head(&self.0)
    }
}

impl<'a> Head<'a> {
    /// The head that [`Head::as_bytes`] has given these bytes for.
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// The offset of the first byte behind the key.
    fn key_end(self) -> usize {
        KEY_LENGTH_BYTES + usize::from(u16::from_le_bytes([self.0[0], self.0[1]]))
    }

    pub fn key(self) -> &'a [u8] {
        &self.0[KEY_LENGTH_BYTES..self.key_end()]
    }

    /// The kind of entry, which is the first byte of its key.
    pub fn kind(self) -> u8 {
        self.0[KEY_LENGTH_BYTES]
    }

    pub fn modified_ms(self) -> u64 {
        (&self.0[self.key_end()..]).get_u64_le()
    }

    pub fn attributes(self) -> &'a [u8] {
        &self.0[self.key_end() + TIME_BYTES..]
    }

    /// The size of the key, the time and the attributes together.
    pub fn bytes(self) -> usize {
        self.0.len()
    }

    /// What [`Head::bytes`] is for a key and attributes of these sizes.
    pub fn bytes_for(key_bytes: usize, attribute_bytes: usize) -> usize {
        KEY_LENGTH_BYTES + key_bytes + TIME_BYTES + attribute_bytes
    }

    pub(super) fn encoded_bytes(self) -> usize {
        size_of::<u32>() + self.bytes()
    }

    pub(super) fn encode(self, output: &mut Vec<u8>) {
        output.put_u32_le(narrow(self.bytes()));
        output.put_slice(self.0);
    }

    pub(super) fn decode(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        let bytes = input.try_get_u32_le()? as usize;
        let head = Self(take(input, bytes)?);
        let is_whole = bytes >= KEY_LENGTH_BYTES && bytes >= head.key_end() + TIME_BYTES;
        if !is_whole || !key::is_well_formed(head.key(), head.attributes()) {
            return Err(Malformed("an entry has no valid key"));
        }
        Ok(head)
    }
}
