//! What the gateway stores beside a bucket, an object, an upload or a part. `docs/store-format.md` gives the bytes.

use std::fmt;

use bytes::{Buf, BufMut};

use crate::protocol::checksum::{Algorithm, Checksum};
use crate::protocol::error::{Code, Result};

const ETAG: u8 = 1;
const CHECKSUM: u8 = 2;
const HEADER: u8 = 3;
const TAG: u8 = 4;
const PART_CHECKSUM: u8 = 5;
const OWNER: u8 = 6;
const CHECKSUM_PLAN: u8 = 7;
const UPLOAD_ID: u8 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Etag {
    pub digest: [u8; 16],
    /// Written behind a hyphen unless zero. It tells clients that the digest is not the content's MD5.
    pub parts: u16,
}

impl Etag {
    pub fn unquoted(&self) -> String {
        let digest = hex::encode(self.digest);
        if self.parts == 0 {
            digest
        } else {
            format!("{digest}-{}", self.parts)
        }
    }

    /// Against a header's list of tags. Clients do not all quote them.
    pub fn is_in(&self, list: &str) -> bool {
        let own = self.unquoted();
        list.split(',')
            .map(|tag| tag.trim().trim_start_matches("W/").trim_matches('"'))
            .any(|tag| tag == "*" || tag == own)
    }

    /// Without decoding the rest, which a listing does not need.
    pub fn of(attributes: &[u8]) -> Self {
        fields(attributes)
            .find_map(|field| field.filter(|(kind, _)| *kind == ETAG))
            .and_then(|(_, value)| Self::decode(value))
            .unwrap_or_default()
    }

    fn decode(mut value: &[u8]) -> Option<Self> {
        Some(Self {
            parts: value.try_get_u16_le().ok()?,
            digest: value.try_into().ok()?,
        })
    }
}

impl fmt::Display for Etag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{}\"", self.unquoted())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub etag: Option<Etag>,
    pub checksum: Option<Checksum>,
    /// Content headers and user metadata, with names in lower case.
    pub headers: Vec<(String, Vec<u8>)>,
    pub tags: Vec<(String, String)>,
    /// Of a multipart object, by the algorithm of `checksum`.
    pub part_checksums: Vec<Vec<u8>>,
    /// Of a bucket; or who began an upload.
    pub owner: String,
    /// Of an upload: the algorithm, and whether the object's checksum is to be composite.
    pub checksum_plan: Option<(Algorithm, bool)>,
    /// Of a multipart object: the upload that made it, so that a repeated completion can be recognised.
    pub upload_id: Option<u64>,
}

/// `None` for a field that is cut short.
fn fields(mut bytes: &[u8]) -> impl Iterator<Item = Option<(u8, &[u8])>> {
    std::iter::from_fn(move || {
        let kind = bytes.try_get_u8().ok()?;
        let value = bytes
            .try_get_u16_le()
            .ok()
            .and_then(|length| bytes.split_off(..usize::from(length)));
        Some(value.map(|value| (kind, value)))
    })
}

fn algorithm(number: u8) -> Option<Algorithm> {
    Algorithm::ALL.into_iter().find(|&algorithm| algorithm as u8 == number)
}

fn text(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.to_vec()).ok()
}

fn pair(mut value: &[u8]) -> Option<(String, &[u8])> {
    let length = value.try_get_u16_le().ok()?;
    Some((text(value.split_off(..usize::from(length))?)?, value))
}

impl Metadata {
    pub fn encode(&self) -> Vec<u8> {
        let length = |bytes: usize| u16::try_from(bytes).expect("a request's head is smaller").to_le_bytes();
        let mut output = Vec::new();
        let mut field = |kind, pieces: &[&[u8]]| {
            output.put_u8(kind);
            output.put_slice(&length(pieces.iter().map(|piece| piece.len()).sum()));
            pieces.iter().for_each(|piece| output.put_slice(piece));
        };
        self.etag
            .iter()
            .for_each(|etag| field(ETAG, &[&etag.parts.to_le_bytes(), &etag.digest]));
        self.checksum.iter().for_each(|sum| {
            field(
                CHECKSUM,
                &[&[sum.algorithm as u8], &sum.parts.to_le_bytes(), &sum.value],
            )
        });
        self.headers
            .iter()
            .for_each(|(name, value)| field(HEADER, &[&length(name.len()), name.as_bytes(), value]));
        self.tags
            .iter()
            .for_each(|(key, value)| field(TAG, &[&length(key.len()), key.as_bytes(), value.as_bytes()]));
        self.part_checksums
            .iter()
            .for_each(|value| field(PART_CHECKSUM, &[value]));
        if !self.owner.is_empty() {
            field(OWNER, &[self.owner.as_bytes()]);
        }
        self.checksum_plan
            .iter()
            .for_each(|&(algorithm, composite)| field(CHECKSUM_PLAN, &[&[algorithm as u8, composite.into()]]));
        self.upload_id
            .iter()
            .for_each(|id| field(UPLOAD_ID, &[&id.to_le_bytes()]));
        output
    }

    pub fn decode(attributes: &[u8]) -> Result<Self> {
        let mut this = Self::default();
        let decoded =
            fields(attributes).try_for_each(|field| field.and_then(|(kind, value)| this.decode_field(kind, value)));
        decoded
            .map(|()| this)
            .ok_or(Code::InternalError.because("The stored metadata is malformed"))
    }

    fn decode_field(&mut self, kind: u8, mut value: &[u8]) -> Option<()> {
        match kind {
            ETAG => self.etag = Some(Etag::decode(value)?),
            CHECKSUM => {
                let (algorithm, parts) = (algorithm(value.try_get_u8().ok()?)?, value.try_get_u16_le().ok()?);
                self.checksum = Some(Checksum {
                    algorithm,
                    parts,
                    value: value.to_vec(),
                });
            }
            HEADER => self
                .headers
                .push(pair(value).map(|(name, value)| (name, value.to_vec()))?),
            TAG => self
                .tags
                .push(pair(value).and_then(|(key, value)| Some((key, text(value)?)))?),
            PART_CHECKSUM => self.part_checksums.push(value.to_vec()),
            OWNER => self.owner = text(value)?,
            CHECKSUM_PLAN => self.checksum_plan = Some((algorithm(*value.first()?)?, *value.get(1)? != 0)),
            UPLOAD_ID => self.upload_id = Some(value.try_get_u64_le().ok()?),
            _ => return None,
        }
        Some(())
    }

    pub fn part_checksum(&self, index: usize) -> Option<Checksum> {
        Some(Checksum {
            algorithm: self.checksum.as_ref()?.algorithm,
            value: self.part_checksums.get(index)?.clone(),
            parts: 0,
        })
    }
}
