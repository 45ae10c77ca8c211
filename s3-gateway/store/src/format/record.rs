//! Records: the changes to the index that the log and the checkpoint are made of.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::{Extent, Malformed, checksum, narrow, take};
use crate::content::{Allocation, Blob, Content};
use crate::limits::PART_BYTES_MAX;
use crate::space::Space;

/// An entry's key, time and attributes in one allocation, in their on-disk form. It is ordered by the key alone.
#[derive(Clone, Debug)]
pub struct Head(triomphe::Arc<[u8]>);

impl Head {
    const FIXED_BYTES: usize = 2 + 8;

    pub fn new(key: &[u8], modified_ms: u64, attributes: &[u8]) -> Self {
        let key_bytes = narrow::<u16, _>(key.len()).to_le_bytes();
        Self(
            [&key_bytes, key, &modified_ms.to_le_bytes(), attributes]
                .concat()
                .into(),
        )
    }

    fn key_bytes(&self) -> usize {
        u16::from_le_bytes([self.0[0], self.0[1]]).into()
    }

    pub fn key(&self) -> &[u8] {
        &self.0[2..2 + self.key_bytes()]
    }

    pub fn modified_ms(&self) -> u64 {
        (&self.0[2 + self.key_bytes()..]).get_u64_le()
    }

    pub fn attributes(&self) -> &[u8] {
        &self.0[Self::FIXED_BYTES + self.key_bytes()..]
    }

    pub fn is(&self, other: &Self) -> bool {
        triomphe::Arc::ptr_eq(&self.0, &other.0)
    }

    fn encoded_bytes(&self) -> usize {
        4 + self.0.len()
    }

    fn encode(&self, output: &mut Vec<u8>) {
        output.put_u32_le(narrow(self.0.len()));
        output.put_slice(&self.0);
    }

    fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let bytes = input.try_get_u32_le()? as usize;
        let head = Self(take(input, bytes)?.into());
        let whole = bytes >= Self::FIXED_BYTES && bytes >= Self::FIXED_BYTES + head.key_bytes();
        (whole && crate::catalog::is_well_formed(&head))
            .then_some(head)
            .ok_or(Malformed("an entry has no valid key"))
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

/// Says which content a record means. A salvage that has lost a record may hold an older one under the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(u32);

impl Fingerprint {
    pub fn of<'a>(contents: impl IntoIterator<Item = &'a Content>) -> Self {
        let mut summary = Vec::new();
        for blob in contents.into_iter().flat_map(Content::blobs) {
            summary.put_u64_le(blob.bytes);
            blob.checksums.iter().for_each(|&checksum| summary.put_u32_le(checksum));
        }
        Self(checksum(&summary))
    }
}

/// The content in `Put` and `Piece` is one blob, never a joined one.
pub enum Record {
    Put(Head, Content),
    Remove(Vec<u8>),
    RemovePrefix(Vec<u8>),
    /// An entry whose content is that of the named entries, one after the other.
    Join(Head, Fingerprint, Vec<Vec<u8>>),
    /// A new head for the content that its key already has.
    Relabel(Head, Fingerprint),
    /// In a checkpoint, a joined entry is its pieces and then a `Gather` with their number.
    Piece(Content),
    Gather(Head, u32),
}

impl Record {
    /// The length and the kind.
    const FRAMING_BYTES: usize = 5;

    /// What an entry takes in a checkpoint.
    pub fn checkpoint_bytes(head: &Head, content: Option<&Content>) -> u64 {
        let blobs = content
            .into_iter()
            .flat_map(Content::blobs)
            .map(|blob| Self::FRAMING_BYTES + blob_bytes(blob));
        let gather = if content.is_none_or(Content::is_joined) {
            Self::FRAMING_BYTES + 4
        } else {
            0
        };
        (head.encoded_bytes() + gather + blobs.sum::<usize>()) as u64
    }

    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        output.put_u32_le(0);
        match self {
            Self::Put(head, content) => {
                output.put_u8(1);
                head.encode(output);
                encode_blob(content, output);
            }
            Self::Remove(key) => {
                output.put_u8(2);
                encode_key(key, output);
            }
            Self::RemovePrefix(prefix) => {
                output.put_u8(3);
                encode_key(prefix, output);
            }
            Self::Join(head, fingerprint, sources) => {
                output.put_u8(4);
                head.encode(output);
                output.put_u32_le(fingerprint.0);
                output.put_u32_le(narrow(sources.len()));
                sources.iter().for_each(|key| encode_key(key, output));
            }
            Self::Relabel(head, fingerprint) => {
                output.put_u8(5);
                head.encode(output);
                output.put_u32_le(fingerprint.0);
            }
            Self::Piece(content) => {
                output.put_u8(6);
                encode_blob(content, output);
            }
            Self::Gather(head, pieces) => {
                output.put_u8(7);
                head.encode(output);
                output.put_u32_le(*pieces);
            }
        }
        let bytes: u32 = narrow(output.len() - start - 4);
        output[start..start + 4].copy_from_slice(&bytes.to_le_bytes());
    }

    /// The size of the record that `input` starts with, if its length field is there.
    pub fn size(mut input: &[u8]) -> Option<usize> {
        Some(4 + input.try_get_u32_le().ok()? as usize)
    }

    pub fn decode(input: &mut &[u8], space: &Arc<Space>) -> Result<Self, Malformed> {
        let bytes = input.try_get_u32_le()? as usize;
        let body = &mut take(input, bytes)?;
        let record = match body.try_get_u8()? {
            1 => Self::Put(Head::decode(body)?, decode_blob(body, space)?),
            2 => Self::Remove(decode_key(body)?),
            3 => Self::RemovePrefix(decode_key(body)?),
            4 => {
                let (head, fingerprint) = (Head::decode(body)?, Fingerprint(body.try_get_u32_le()?));
                let sources = (0..body.try_get_u32_le()?).map(|_| decode_key(body));
                Self::Join(head, fingerprint, sources.collect::<Result<_, _>>()?)
            }
            5 => Self::Relabel(Head::decode(body)?, Fingerprint(body.try_get_u32_le()?)),
            6 => Self::Piece(decode_blob(body, space)?),
            7 => Self::Gather(Head::decode(body)?, body.try_get_u32_le()?),
            _ => return Err(Malformed("a record is of an unknown kind")),
        };
        body.is_empty()
            .then_some(record)
            .ok_or(Malformed("a record is longer than its fields"))
    }
}

fn encode_key(key: &[u8], output: &mut Vec<u8>) {
    output.put_u16_le(narrow(key.len()));
    output.put_slice(key);
}

fn decode_key(input: &mut &[u8]) -> Result<Vec<u8>, Malformed> {
    let bytes = input.try_get_u16_le()?;
    Ok(take(input, bytes.into())?.to_vec())
}

fn blob_bytes(blob: &Blob) -> usize {
    8 + 4 + blob.allocation.extents().len() * Extent::ENCODED_BYTES + blob.checksums.len() * 4
}

fn encode_blob(content: &Content, output: &mut Vec<u8>) {
    let blob = content.blob();
    output.put_u64_le(blob.bytes);
    output.put_u32_le(narrow(blob.allocation.extents().len()));
    blob.allocation.extents().for_each(|extent| extent.encode(output));
    blob.checksums.iter().for_each(|&checksum| output.put_u32_le(checksum));
}

fn decode_blob(input: &mut &[u8], space: &Arc<Space>) -> Result<Content, Malformed> {
    let bytes = input.try_get_u64_le()?;
    if bytes > PART_BYTES_MAX {
        return Err(Malformed("a blob is too long"));
    }
    let (mut allocation, mut missing_blocks) = (Allocation::empty(space.clone()), Blob::blocks(bytes));
    for _ in 0..input.try_get_u32_le()? {
        let extent = Extent::decode(input)?;
        missing_blocks = missing_blocks
            .checked_sub(extent.blocks)
            .ok_or(Malformed("a blob has too many blocks"))?;
        allocation.push(extent);
    }
    if missing_blocks > 0 {
        return Err(Malformed("a blob has too few blocks"));
    }
    let checksums = (0..Blob::checksum_count(bytes))
        .map(|_| input.try_get_u32_le())
        .collect::<Result<_, _>>()?;
    Ok(Blob {
        bytes,
        allocation,
        checksums,
    }
    .into())
}
