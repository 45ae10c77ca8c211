//! Records: the changes to the index that the log and the checkpoint are made of.
//!
//! A record is the length of what follows, a kind, and the fields of that kind.

use std::borrow::Cow;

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
const MOVE: u8 = 8;
const SHARE: u8 = 9;
const PUT_SHARED: u8 = 10;
const GATHER_SHARED: u8 = 11;

const LENGTH_BYTES: usize = 4;
/// The length and the kind.
const FRAMING_BYTES: usize = LENGTH_BYTES + 1;

/// A change to the index. `B` is one blob: a plain one after decoding, and one that owns its extents in a store.
pub enum Record<'a, B = PlainBlob> {
    /// Sets an entry.
    Put(Head<'a>, B),
    /// Removes the entry with this key.
    Remove(&'a [u8]),
    /// Removes the entries whose keys start with these bytes.
    RemovePrefix(Cow<'a, [u8]>),
    /// Sets an entry to the blobs of the named entries, one after the other.
    Join(Head<'a>, Fingerprint, KeyList),
    /// Gives a new head to the content that the head's key already has.
    Relabel(Head<'a>, Fingerprint),
    /// In a checkpoint: one blob of the next `Gather`.
    Piece(B),
    /// In a checkpoint: sets an entry to the pieces before it, and says how many those are.
    Gather(Head<'a>, u32),
    /// Removes the entry with this key, and sets another entry to its content.
    Move(Head<'a>, Fingerprint, &'a [u8]),
    /// Sets an entry to the content of the entry with this key, which keeps it too.
    Share(Head<'a>, Fingerprint, &'a [u8]),
    /// In a checkpoint: as `Put`, of a content that other entries may have too.
    PutShared(Head<'a>, B),
    /// In a checkpoint: as `Gather`, of a content that other entries may have too.
    GatherShared(Head<'a>, u32),
}

impl<'a, B: BlobFields> Record<'a, B> {
    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        // The length is filled in last.
        output.put_u32_le(0);
        self.encode_body(output);
        let (length, body) = output[start..].split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&u32::to_le_bytes(narrow(body.len())));
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Put(..) => PUT,
            Self::Remove(_) => REMOVE,
            Self::RemovePrefix(_) => REMOVE_PREFIX,
            Self::Join(..) => JOIN,
            Self::Relabel(..) => RELABEL,
            Self::Piece(_) => PIECE,
            Self::Gather(..) => GATHER,
            Self::Move(..) => MOVE,
            Self::Share(..) => SHARE,
            Self::PutShared(..) => PUT_SHARED,
            Self::GatherShared(..) => GATHER_SHARED,
        }
    }

    fn encode_body(&self, output: &mut Vec<u8>) {
        output.put_u8(self.kind());
        match self {
            Self::Put(head, blob) | Self::PutShared(head, blob) => {
                head.encode(output);
                blob::encode(blob, output);
            }
            Self::Remove(key) => encode_key(key, output),
            Self::RemovePrefix(prefix) => encode_key(prefix, output),
            Self::Join(head, fingerprint, sources) => {
                head.encode(output);
                output.put_u32_le(fingerprint.0);
                sources.encode(output);
            }
            Self::Relabel(head, fingerprint) => {
                head.encode(output);
                output.put_u32_le(fingerprint.0);
            }
            Self::Piece(blob) => blob::encode(blob, output),
            Self::Gather(head, piece_count) | Self::GatherShared(head, piece_count) => {
                head.encode(output);
                output.put_u32_le(*piece_count);
            }
            Self::Move(head, fingerprint, source) | Self::Share(head, fingerprint, source) => {
                head.encode(output);
                output.put_u32_le(fingerprint.0);
                encode_key(source, output);
            }
        }
    }

    /// The same record, with its blob in another form if it has one.
    pub fn map_blob<C>(self, convert: impl FnOnce(B) -> C) -> Record<'a, C> {
        match self {
            Self::Put(head, blob) => Record::Put(head, convert(blob)),
            Self::Remove(key) => Record::Remove(key),
            Self::RemovePrefix(prefix) => Record::RemovePrefix(prefix),
            Self::Join(head, fingerprint, sources) => Record::Join(head, fingerprint, sources),
            Self::Relabel(head, fingerprint) => Record::Relabel(head, fingerprint),
            Self::Piece(blob) => Record::Piece(convert(blob)),
            Self::Gather(head, piece_count) => Record::Gather(head, piece_count),
            Self::Move(head, fingerprint, source) => Record::Move(head, fingerprint, source),
            Self::Share(head, fingerprint, source) => Record::Share(head, fingerprint, source),
            Self::PutShared(head, blob) => Record::PutShared(head, convert(blob)),
            Self::GatherShared(head, piece_count) => Record::GatherShared(head, piece_count),
        }
    }
}

impl<'a> Record<'a> {
    /// The size of the field that a record starts with.
    pub const LENGTH_BYTES: usize = LENGTH_BYTES;

    /// The size of a `Piece` with this blob.
    pub fn piece_bytes(blob: &impl BlobFields) -> u64 {
        (FRAMING_BYTES + blob.encoded_bytes()) as u64
    }

    /// The size of a `Put` with this head and this blob.
    pub fn put_bytes(head: Head<'_>, blob: &impl BlobFields) -> u64 {
        (FRAMING_BYTES + head.encoded_bytes() + blob.encoded_bytes()) as u64
    }

    /// The size of a `Gather` with this head.
    pub fn gather_bytes(head: Head<'_>) -> u64 {
        (FRAMING_BYTES + head.encoded_bytes() + size_of::<u32>()) as u64
    }

    /// The size of the record that `input` starts with, if the record's length field is there.
    pub fn size(mut input: &[u8]) -> Option<usize> {
        let body_bytes = input.try_get_u32_le().ok()?;
        Some(LENGTH_BYTES + body_bytes as usize)
    }

    /// Takes one record off the front of the input.
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, Malformed> {
        let body_bytes = input.try_get_u32_le()? as usize;
        let mut body = take(input, body_bytes)?;
        let record = Self::decode_body(&mut body)?;
        if !body.is_empty() {
            return Err(Malformed("a record is longer than its fields"));
        }
        Ok(record)
    }

    /// Takes a record's fields off its body, in the order in which they are named here.
    fn decode_body(body: &mut &'a [u8]) -> Result<Self, Malformed> {
        let fingerprint = |body: &mut &[u8]| body.try_get_u32_le().map(Fingerprint);
        Ok(match body.try_get_u8()? {
            PUT => Self::Put(Head::decode(body)?, PlainBlob::decode(body)?),
            REMOVE => Self::Remove(decode_key(body)?),
            REMOVE_PREFIX => Self::RemovePrefix(decode_key(body)?.into()),
            JOIN => Self::Join(Head::decode(body)?, fingerprint(body)?, KeyList::decode(body)?),
            RELABEL => Self::Relabel(Head::decode(body)?, fingerprint(body)?),
            PIECE => Self::Piece(PlainBlob::decode(body)?),
            GATHER => Self::Gather(Head::decode(body)?, body.try_get_u32_le()?),
            MOVE => Self::Move(Head::decode(body)?, fingerprint(body)?, decode_key(body)?),
            SHARE => Self::Share(Head::decode(body)?, fingerprint(body)?, decode_key(body)?),
            PUT_SHARED => Self::PutShared(Head::decode(body)?, PlainBlob::decode(body)?),
            GATHER_SHARED => Self::GatherShared(Head::decode(body)?, body.try_get_u32_le()?),
            _ => return Err(Malformed("a record is of an unknown kind")),
        })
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
