//! Records: the changes to the index that the log and the checkpoint are made of.
//!
//! A record is the length of what follows, a kind, and the fields of that kind.

use bytes::{Buf, BufMut};

use super::blob::{self, BlobFields, Fingerprint, PlainBlob};
use super::codec::{Malformed, narrow, take};
use super::head::Head;

const PUT: u8 = 1;
const REMOVE: u8 = 2;
const REMOVE_PREFIX: u8 = 3;
const JOIN: u8 = 4;
const RELABEL: u8 = 5;
const PIECE: u8 = 6;
const GATHER: u8 = 7;

const LENGTH_BYTES: usize = 4;
/// The length and the kind.
const FRAMING_BYTES: usize = LENGTH_BYTES + 1;

/// A change to the index. `B` is one blob: a plain one after decoding, and one that owns its extents in a store.
pub enum Record<B = PlainBlob> {
    /// Sets an entry.
    Put(Head, B),
    /// Removes the entry with this key.
    Remove(Vec<u8>),
    /// Removes the entries whose keys start with these bytes.
    RemovePrefix(Vec<u8>),
    /// Sets an entry to the blobs of the named entries, one after the other.
    Join(Head, Fingerprint, KeyList),
    /// Gives a new head to the content that the head's key already has.
    Relabel(Head, Fingerprint),
    /// In a checkpoint: one blob of the next `Gather`.
    Piece(B),
    /// In a checkpoint: sets an entry to the pieces before it, and says how many those are.
    Gather(Head, u32),
}

impl<B: BlobFields> Record<B> {
    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        // The length is filled in last.
        output.put_u32_le(0);
        self.encode_body(output);
        let (length, body) = output[start..].split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&u32::to_le_bytes(narrow(body.len())));
    }

    fn encode_body(&self, output: &mut Vec<u8>) {
        match self {
            Self::Put(head, blob) => {
                output.put_u8(PUT);
                head.encode(output);
                blob::encode(blob, output);
            }
            Self::Remove(key) => {
                output.put_u8(REMOVE);
                encode_key(key, output);
            }
            Self::RemovePrefix(prefix) => {
                output.put_u8(REMOVE_PREFIX);
                encode_key(prefix, output);
            }
            Self::Join(head, fingerprint, sources) => {
                output.put_u8(JOIN);
                head.encode(output);
                output.put_u32_le(fingerprint.0);
                sources.encode(output);
            }
            Self::Relabel(head, fingerprint) => {
                output.put_u8(RELABEL);
                head.encode(output);
                output.put_u32_le(fingerprint.0);
            }
            Self::Piece(blob) => {
                output.put_u8(PIECE);
                blob::encode(blob, output);
            }
            Self::Gather(head, piece_count) => {
                output.put_u8(GATHER);
                head.encode(output);
                output.put_u32_le(*piece_count);
            }
        }
    }

    /// The same record, with its blob in another form if it has one.
    pub fn map_blob<C>(self, convert: impl FnOnce(B) -> C) -> Record<C> {
        match self {
            Self::Put(head, blob) => Record::Put(head, convert(blob)),
            Self::Remove(key) => Record::Remove(key),
            Self::RemovePrefix(prefix) => Record::RemovePrefix(prefix),
            Self::Join(head, fingerprint, sources) => Record::Join(head, fingerprint, sources),
            Self::Relabel(head, fingerprint) => Record::Relabel(head, fingerprint),
            Self::Piece(blob) => Record::Piece(convert(blob)),
            Self::Gather(head, piece_count) => Record::Gather(head, piece_count),
        }
    }
}

impl Record {
    /// The size of a `Piece` with this blob.
    pub fn piece_bytes(blob: &impl BlobFields) -> u64 {
        (FRAMING_BYTES + blob.encoded_bytes()) as u64
    }

    /// The size of a `Put` with this head and this blob.
    pub fn put_bytes(head: &Head, blob: &impl BlobFields) -> u64 {
        (FRAMING_BYTES + head.encoded_bytes() + blob.encoded_bytes()) as u64
    }

    /// The size of a `Gather` with this head.
    pub fn gather_bytes(head: &Head) -> u64 {
        (FRAMING_BYTES + head.encoded_bytes() + size_of::<u32>()) as u64
    }

    /// The size of the record that `input` starts with, if the record's length field is there.
    pub fn size(mut input: &[u8]) -> Option<usize> {
        let body_bytes = input.try_get_u32_le().ok()?;
        Some(LENGTH_BYTES + body_bytes as usize)
    }

    /// Takes one record off the front of the input.
    pub fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let body_bytes = input.try_get_u32_le()? as usize;
        let mut body = take(input, body_bytes)?;
        let record = Self::decode_body(&mut body)?;
        if !body.is_empty() {
            return Err(Malformed("a record is longer than its fields"));
        }
        Ok(record)
    }

    fn decode_body(body: &mut &[u8]) -> Result<Self, Malformed> {
        match body.try_get_u8()? {
            PUT => {
                let head = Head::decode(body)?;
                Ok(Self::Put(head, PlainBlob::decode(body)?))
            }
            REMOVE => Ok(Self::Remove(decode_key(body)?.to_vec())),
            REMOVE_PREFIX => Ok(Self::RemovePrefix(decode_key(body)?.to_vec())),
            JOIN => {
                let head = Head::decode(body)?;
                let fingerprint = Fingerprint(body.try_get_u32_le()?);
                Ok(Self::Join(head, fingerprint, KeyList::decode(body)?))
            }
            RELABEL => {
                let head = Head::decode(body)?;
                Ok(Self::Relabel(head, Fingerprint(body.try_get_u32_le()?)))
            }
            PIECE => Ok(Self::Piece(PlainBlob::decode(body)?)),
            GATHER => {
                let head = Head::decode(body)?;
                Ok(Self::Gather(head, body.try_get_u32_le()?))
            }
            _ => Err(Malformed("a record is of an unknown kind")),
        }
    }
}

/// The keys that a `Join` names. They stay in their on-disk form, so that thousands of them take one allocation.
#[derive(Default)]
pub struct KeyList {
    count: u32,
    encoded: Vec<u8>,
}

impl KeyList {
    pub fn push(&mut self, key: &[u8]) {
        self.count += 1;
        encode_key(key, &mut self.encoded);
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut rest = &self.encoded[..];
        (0..self.count).map(move |_| decode_key(&mut rest).expect("the list holds whole keys"))
    }

    fn encode(&self, output: &mut Vec<u8>) {
        output.put_u32_le(self.count);
        output.put_slice(&self.encoded);
    }

    fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let count = input.try_get_u32_le()?;
        let from_first_key = *input;
        for _ in 0..count {
            decode_key(input)?;
        }
        let encoded_bytes = from_first_key.len() - input.len();
        Ok(Self {
            count,
            encoded: from_first_key[..encoded_bytes].to_vec(),
        })
    }
}

fn encode_key(key: &[u8], output: &mut Vec<u8>) {
    output.put_u16_le(narrow(key.len()));
    output.put_slice(key);
}

fn decode_key<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let key_bytes = input.try_get_u16_le()?;
    take(input, key_bytes.into())
}
