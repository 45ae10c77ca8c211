//! What the gateway stores beside a bucket, an object, an upload or a part. To the store these are opaque attributes.
//!
//! The attributes are a list of fields. A field is a byte for its kind, two bytes for its length, and its value.
//! Numbers are little-endian. `docs/store-format.md` gives the value of each kind.
//!
//! Invariants:
//! - The ETag is the first field, and the checksum the next.
//! - Attributes have a checksum for no part, or for as many parts as their ETag counts. Those fields are of one size,
//!   follow each other, and come after the ETag. So a reader steps over all of them at once, however many there are.

use std::fmt;

use bytes::{Buf, BufMut};

use crate::protocol::checksum::{Algorithm, Checksum};
use crate::protocol::error::{Code, Result, S3Error};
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
const RENAME: u8 = 9;

/// A field's kind and length.
const FIELD_HEAD_BYTES: usize = 3;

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
        let mut digits = hex::Buffer::<16>::new();
        formatter.write_str("\"")?;
        formatter.write_str(digits.format(&self.digest))?;
        if self.parts != 0 {
            write!(formatter, "-{}", self.parts)?;
        }
        formatter.write_str("\"")
    }
}

/// The checksums of a multipart object's parts. They are kept as they are stored, in one allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartChecksums {
    fields: Vec<u8>,
}

impl PartChecksums {
    /// Adds the checksum of the next part. All parts have checksums by the same algorithm.
    pub fn push(&mut self, value: &[u8]) {
        put_field(&mut self.fields, PART_CHECKSUM, &[value]);
    }

    /// What the checksums take of the attributes.
    pub fn bytes(&self) -> usize {
        self.fields.len()
    }
}

/// The values of fields that are all of one size.
fn values_of_equal_fields(fields: &[u8]) -> impl Iterator<Item = &[u8]> {
    // Where there is no field, any size will do.
    let field_bytes = Field::size_of_first(fields).unwrap_or(FIELD_HEAD_BYTES);
    fields.chunks_exact(field_bytes).map(|field| &field[FIELD_HEAD_BYTES..])
}

/// The checksums of the parts in stored attributes, in order. Attributes that are malformed have none.
pub fn part_checksums(mut attributes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let etag = Etag::of(attributes);
    while attributes.first() != Some(&PART_CHECKSUM) {
        if Field::take_from(&mut attributes).is_none() {
            return values_of_equal_fields(&[]);
        }
    }
    values_of_equal_fields(take_part_checksums(&mut attributes, etag).unwrap_or_default())
}

/// The algorithm of the checksum in an object's stored attributes, and whether that checksum is composite. It decodes no
/// other field: a listing needs none.
pub fn checksum_kind(mut attributes: &[u8]) -> Option<(Algorithm, bool)> {
    let mut fields = std::iter::from_fn(|| Field::take_from(&mut attributes));
    let mut field = fields
        .find(|field| field.kind != ETAG)
        .filter(|field| field.kind == CHECKSUM)?;
    let algorithm = take_algorithm(&mut field.value)?;
    let parts = field.value.try_get_u16_le().ok()?;
    Some((algorithm, parts > 0))
}

/// The start of an object's stored attributes that has all which a listing shows: the ETag and the checksum.
pub fn listed_attributes(attributes: &[u8]) -> &[u8] {
    let mut rest = attributes;
    while matches!(rest.first(), Some(&(ETAG | CHECKSUM))) && Field::take_from(&mut rest).is_some() {}
    &attributes[..attributes.len() - rest.len()]
}

/// Digests of the request that last renamed an object, so that a repeated one can be recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RenameReceipt {
    pub token: [u8; 16],
    pub arguments: [u8; 8],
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
    pub part_checksums: PartChecksums,
    /// The name of the user who created a bucket, or who began an upload.
    pub owner: String,
    /// The checksum algorithm of an upload, and whether the checksum of its object is to be composite.
    pub checksum_plan: Option<(Algorithm, bool)>,
    /// The upload that made a multipart object, so that a repeated completion can be recognised.
    pub upload_id: Option<u64>,
    pub rename: Option<RenameReceipt>,
}

impl Metadata {
    /// Whether the object has parts. A copy of such an object has none, although it shares their content.
    pub fn is_multipart(&self) -> bool {
        self.upload_id.is_some()
    }

    /// The attributes that the store is to keep.
    pub fn encode(&self) -> Vec<u8> {
        debug_assert!(self.has_checksums_of_all_parts_or_none());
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
        output.put_slice(&self.part_checksums.fields);
        if !self.owner.is_empty() {
            put_field(&mut output, OWNER, &[self.owner.as_bytes()]);
        }
        if let Some((algorithm, is_composite)) = self.checksum_plan {
            put_field(&mut output, CHECKSUM_PLAN, &[&[algorithm as u8, is_composite.into()]]);
        }
        if let Some(id) = self.upload_id {
            put_field(&mut output, UPLOAD_ID, &[&id.to_le_bytes()]);
        }
        if let Some(receipt) = &self.rename {
            put_field(&mut output, RENAME, &[&receipt.token, &receipt.arguments]);
        }
        output
    }

    fn has_checksums_of_all_parts_or_none(&self) -> bool {
        let count = values_of_equal_fields(&self.part_checksums.fields).count();
        count == 0 || self.etag.is_some_and(|etag| usize::from(etag.parts) == count)
    }

    /// Reads the attributes that the store has kept, all of them. Use this for metadata that is to be stored again.
    pub fn decode(attributes: &[u8]) -> Result<Self> {
        let (mut metadata, part_fields) = Self::decode_fields(attributes).ok_or_else(malformed)?;
        metadata.part_checksums.fields = part_fields.to_vec();
        Ok(metadata)
    }

    /// Reads the attributes without the parts' checksums, at a cost that does not depend on the number of parts.
    pub fn decode_summary(attributes: &[u8]) -> Result<Self> {
        let (metadata, _) = Self::decode_fields(attributes).ok_or_else(malformed)?;
        Ok(metadata)
    }

    /// Returns the metadata without the parts' checksums, and the fields of those checksums as they are stored.
    fn decode_fields(mut attributes: &[u8]) -> Option<(Self, &[u8])> {
        let mut metadata = Self::default();
        let mut part_fields: &[u8] = &[];
        while let Some(&kind) = attributes.first() {
            if kind == PART_CHECKSUM && part_fields.is_empty() {
                part_fields = take_part_checksums(&mut attributes, metadata.etag?)?;
            } else {
                metadata.adopt(Field::take_from(&mut attributes)?)?;
            }
        }
        Some((metadata, part_fields))
    }

    /// Adds what a field says. Returns `None` if the field is malformed, out of place, or of an unknown kind.
    fn adopt(&mut self, field: Field) -> Option<()> {
        let mut value = field.value;
        match field.kind {
            ETAG if self.etag.is_none() => self.etag = Some(Etag::decode(value)?),
            CHECKSUM => {
                let algorithm = take_algorithm(&mut value)?;
                let parts = value.try_get_u16_le().ok()?;
                if value.len() != algorithm.bytes() {
                    return None;
                }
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
            OWNER => self.owner = to_text(value)?,
            CHECKSUM_PLAN => {
                let algorithm = take_algorithm(&mut value)?;
                let is_composite = value.try_get_u8().ok()? != 0;
                self.checksum_plan = Some((algorithm, is_composite));
            }
            UPLOAD_ID => self.upload_id = Some(value.try_get_u64_le().ok()?),
            RENAME => {
                let (token, arguments) = value.split_first_chunk()?;
                self.rename = Some(RenameReceipt {
                    token: *token,
                    arguments: arguments.try_into().ok()?,
                });
            }
            _ => return None,
        }
        Some(())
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

    /// The size of the first field in the input, with its kind and length.
    fn size_of_first(mut input: &[u8]) -> Option<usize> {
        let field = Field::take_from(&mut input)?;
        Some(FIELD_HEAD_BYTES + field.value.len())
    }
}

fn malformed() -> S3Error {
    Code::InternalError.because("The stored metadata is malformed")
}

/// Takes from the input a field for each part that the ETag counts. It looks only at the first and the last of them:
/// the store's own checksums vouch for the bytes between.
fn take_part_checksums<'a>(input: &mut &'a [u8], etag: Etag) -> Option<&'a [u8]> {
    let field_bytes = Field::size_of_first(input)?;
    let fields = input.split_off(..field_bytes * usize::from(etag.parts))?;
    let last = fields.rchunks_exact(field_bytes).next()?;
    let are_alike = last[..FIELD_HEAD_BYTES] == fields[..FIELD_HEAD_BYTES];
    are_alike.then_some(fields)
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

#[cfg(test)]
mod tests {
    use super::*;

    const PARTS: u16 = 10_000;

    fn checksum_of_part(index: u16) -> [u8; 4] {
        u32::from(index).to_be_bytes()
    }

    fn multipart_object() -> Metadata {
        let mut part_checksums = PartChecksums::default();
        for index in 0..PARTS {
            part_checksums.push(&checksum_of_part(index));
        }
        Metadata {
            etag: Some(Etag {
                digest: [7; 16],
                parts: PARTS,
            }),
            checksum: Some(Checksum::parse(Algorithm::Crc32, "AAAAAA==").unwrap()),
            part_checksums,
            upload_id: Some(9),
            ..Metadata::default()
        }
    }

    #[test]
    fn the_checksums_of_parts_come_back() {
        let attributes = multipart_object().encode();
        assert_eq!(Metadata::decode(&attributes).unwrap(), multipart_object());
        let expected: Vec<_> = (0..PARTS).map(checksum_of_part).collect();
        assert_eq!(part_checksums(&attributes).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_summary_neither_visits_nor_copies_the_checksums_of_parts() {
        let mut attributes = multipart_object().encode();
        // A reader that went from field to field would lose its way here.
        attributes[1000..60_000].fill(0xff);
        let summary = Metadata::decode_summary(&attributes).unwrap();
        assert_eq!(summary.upload_id, Some(9));
        assert_eq!(summary.part_checksums.fields.capacity(), 0);
    }

    #[test]
    fn checksums_of_more_or_fewer_parts_than_the_etag_counts_are_malformed() {
        for parts in [0, PARTS - 1, PARTS + 1] {
            let mut attributes = multipart_object().encode();
            attributes[FIELD_HEAD_BYTES..][..2].copy_from_slice(&parts.to_le_bytes());
            assert_eq!(Metadata::decode(&attributes).unwrap_err().code, Code::InternalError);
        }
    }
}
