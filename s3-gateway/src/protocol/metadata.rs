//! What the gateway stores beside a bucket, an object, an upload or a part. To the store these are opaque attributes.
//!
//! The attributes are a list of fields. A field is a byte for its kind, two bytes for its length, and its value.
//! Numbers are little-endian. `docs/store-format.md` gives the value of each kind.

use std::fmt;

use bytes::{Buf, BufMut};

use crate::protocol::checksum::{Algorithm, Checksum};
use crate::protocol::error::{Code, Result};
use crate::protocol::request::HEAD_BYTES_MAX;

// The kinds of field.
const ETAG: u8 = 1;
const CHECKSUM: u8 = 2;
const HEADER: u8 = 3;
const TAG: u8 = 4;
const PART_CHECKSUM: u8 = 5;
const OWNER: u8 = 6;
const CHECKSUM_PLAN: u8 = 7;
const UPLOAD_ID: u8 = 8;

const _: () = assert!(
    HEAD_BYTES_MAX + size_of::<u16>() <= u16::MAX as usize,
    "the longest field is a header with the length of its name, and a field's length has two bytes"
);

/// The entity tag of an object or of a part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Etag {
    pub digest: [u8; 16],
    /// The number that follows the digest after a hyphen, unless it is zero. The hyphen tells clients that the digest
    /// is not the content's MD5.
    pub parts: u16,
}

impl Etag {
    /// The ETag's text without the quotes that `Display` puts around it.
    pub fn unquoted(&self) -> String {
        let digest = hex::encode(self.digest);
        if self.parts == 0 {
            digest
        } else {
            format!("{digest}-{}", self.parts)
        }
    }

    /// Whether the list of ETags in a header such as `If-Match` includes this one. Not all clients quote ETags.
    pub fn is_in(&self, list: &str) -> bool {
        let own = self.unquoted();
        list.split(',')
            .map(|tag| tag.trim().trim_start_matches("W/").trim_matches('"'))
            .any(|tag| tag == "*" || tag == own)
    }

    /// The ETag in stored attributes, or zeros if they have none. It decodes no other field: a listing needs none.
    pub fn of(mut attributes: &[u8]) -> Self {
        while let Some(field) = Field::take_from(&mut attributes) {
            if field.kind == ETAG {
                return Self::decode(field.value).unwrap_or_default();
            }
        }
        Self::default()
    }

    fn decode(mut value: &[u8]) -> Option<Self> {
        let parts = value.try_get_u16_le().ok()?;
        let digest = value.try_into().ok()?;
        Some(Self { digest, parts })
    }
}

impl fmt::Display for Etag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "\"{}\"", self.unquoted())
    }
}

/// The attributes of a bucket, an object, an upload or a part. Each of those leaves empty what it does not have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub etag: Option<Etag>,
    pub checksum: Option<Checksum>,
    /// The names and values of content headers and of user metadata. The names are in lower case.
    pub headers: Vec<(String, Vec<u8>)>,
    /// The keys and values of tags.
    pub tags: Vec<(String, String)>,
    /// The checksum of each part of a multipart object, by the algorithm of `checksum`.
    pub part_checksums: Vec<Vec<u8>>,
    /// The name of the user who created a bucket, or who began an upload.
    pub owner: String,
    /// The checksum algorithm of an upload, and whether the checksum of its object is to be composite.
    pub checksum_plan: Option<(Algorithm, bool)>,
    /// The upload that made a multipart object, so that a repeated completion can be recognised.
    pub upload_id: Option<u64>,
}

impl Metadata {
    /// The attributes that the store is to keep.
    pub fn encode(&self) -> Vec<u8> {
        let mut output = Vec::new();
        if let Some(etag) = &self.etag {
            put_field(&mut output, ETAG, &[&etag.parts.to_le_bytes(), &etag.digest]);
        }
        if let Some(checksum) = &self.checksum {
            let algorithm = [checksum.algorithm as u8];
            let parts = checksum.parts.to_le_bytes();
            put_field(&mut output, CHECKSUM, &[&algorithm, &parts, &checksum.value]);
        }
        for (name, value) in &self.headers {
            put_named_value(&mut output, HEADER, name, value);
        }
        for (key, value) in &self.tags {
            put_named_value(&mut output, TAG, key, value.as_bytes());
        }
        for value in &self.part_checksums {
            put_field(&mut output, PART_CHECKSUM, &[value]);
        }
        if !self.owner.is_empty() {
            put_field(&mut output, OWNER, &[self.owner.as_bytes()]);
        }
        if let Some((algorithm, is_composite)) = self.checksum_plan {
            put_field(&mut output, CHECKSUM_PLAN, &[&[algorithm as u8, is_composite.into()]]);
        }
        if let Some(id) = self.upload_id {
            put_field(&mut output, UPLOAD_ID, &[&id.to_le_bytes()]);
        }
        output
    }

    /// Reads the attributes that the store has kept.
    pub fn decode(attributes: &[u8]) -> Result<Self> {
        match Self::decode_fields(attributes) {
            Some(metadata) => Ok(metadata),
            None => Code::InternalError.fail("The stored metadata is malformed"),
        }
    }

    fn decode_fields(mut attributes: &[u8]) -> Option<Self> {
        let mut metadata = Self::default();
        while !attributes.is_empty() {
            let field = Field::take_from(&mut attributes)?;
            metadata.adopt(field)?;
        }
        Some(metadata)
    }

    /// Adds what a field says. Returns `None` if the field is malformed, or of an unknown kind.
    fn adopt(&mut self, field: Field) -> Option<()> {
        let mut value = field.value;
        match field.kind {
            ETAG => self.etag = Some(Etag::decode(value)?),
            CHECKSUM => {
                let algorithm = take_algorithm(&mut value)?;
                let parts = value.try_get_u16_le().ok()?;
                self.checksum = Some(Checksum {
                    algorithm,
                    parts,
                    value: value.to_vec(),
                });
            }
            HEADER => {
                let name = to_text(take_counted(&mut value)?)?;
                self.headers.push((name, value.to_vec()));
            }
            TAG => {
                let key = to_text(take_counted(&mut value)?)?;
                self.tags.push((key, to_text(value)?));
            }
            PART_CHECKSUM => self.part_checksums.push(value.to_vec()),
            OWNER => self.owner = to_text(value)?,
            CHECKSUM_PLAN => {
                let algorithm = take_algorithm(&mut value)?;
                let is_composite = value.try_get_u8().ok()? != 0;
                self.checksum_plan = Some((algorithm, is_composite));
            }
            UPLOAD_ID => self.upload_id = Some(value.try_get_u64_le().ok()?),
            _ => return None,
        }
        Some(())
    }

    /// The checksum of one part of a multipart object. The first part has the index 0.
    pub fn part_checksum(&self, index: usize) -> Option<Checksum> {
        Some(Checksum {
            algorithm: self.checksum.as_ref()?.algorithm,
            value: self.part_checksums.get(index)?.clone(),
            parts: 0,
        })
    }
}

/// One field of stored attributes.
struct Field<'a> {
    kind: u8,
    value: &'a [u8],
}

impl<'a> Field<'a> {
    /// Takes the first field from the input. Returns `None` if the input is empty, or ends inside the field.
    fn take_from(input: &mut &'a [u8]) -> Option<Self> {
        let kind = input.try_get_u8().ok()?;
        let value = take_counted(input)?;
        Some(Self { kind, value })
    }
}

/// Takes a length of two bytes from the input, and then that many bytes, which it returns.
fn take_counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u16_le().ok()?;
    input.split_off(..usize::from(length))
}

fn take_algorithm(input: &mut &[u8]) -> Option<Algorithm> {
    let number = input.try_get_u8().ok()?;
    Algorithm::ALL.into_iter().find(|&algorithm| algorithm as u8 == number)
}

fn to_text(bytes: &[u8]) -> Option<String> {
    String::from_utf8(bytes.to_vec()).ok()
}

fn encode_length(bytes: usize) -> [u8; 2] {
    let length = u16::try_from(bytes).expect("no field is longer than a request's head");
    length.to_le_bytes()
}

/// Appends a field whose value is the pieces, one after the other.
fn put_field(output: &mut Vec<u8>, kind: u8, pieces: &[&[u8]]) {
    let value_bytes = pieces.iter().map(|piece| piece.len()).sum();
    output.put_u8(kind);
    output.put_slice(&encode_length(value_bytes));
    for piece in pieces {
        output.put_slice(piece);
    }
}

/// Appends a field that holds a name's length, the name, and a value.
fn put_named_value(output: &mut Vec<u8>, kind: u8, name: &str, value: &[u8]) {
    put_field(output, kind, &[&encode_length(name.len()), name.as_bytes(), value]);
}
