//! How requests and answers speak of multipart uploads: their ids, part numbers and checksum types.

use std::fmt;

use kantele_store::Upload;
use kantele_store::limits::PARTS_MAX;

use crate::protocol::checksum::{Algorithm, kind_name};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::Request;
use crate::protocol::store_terms::UploadFacts;
use crate::protocol::xml::Xml;

const ID_DIGITS: usize = 16;
/// Some clients' XML parsers turn a text that looks like a number into one, and send another text back.
const ID_PREFIX: &str = "upload-";

/// The store's id of an upload, which clients see in hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UploadId(pub u64);

impl UploadId {
    /// Reads an id. One that an earlier release gave out has no prefix.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix(ID_PREFIX).unwrap_or(text);
        kantele_token::hex_field(digits, ID_DIGITS).ok().map(Self)
    }

    /// The id in the request's `uploadId`, if that is well-formed.
    pub fn of(request: &Request) -> Option<Self> {
        Self::parse(request.parameter("uploadId")?)
    }
}

impl fmt::Display for UploadId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{ID_PREFIX}{:0ID_DIGITS$x}", self.0)
    }
}

/// The request's `partNumber`, if it has one. The first part has the number 1.
pub fn part_number(request: &Request) -> Result<Option<u16>> {
    let Some(number) = request.number("partNumber")? else {
        return Ok(None);
    };
    match u16::try_from(number) {
        Ok(number @ 1..=PARTS_MAX) => Ok(Some(number)),
        _ => Code::InvalidArgument.fail(format!(
            "Part number must be an integer between 1 and {PARTS_MAX}, inclusive"
        )),
    }
}

pub fn required_part_number(request: &Request) -> Result<u16> {
    part_number(request)?.ok_or(Code::InvalidArgument.because("partNumber is missing"))
}

/// The checksum algorithm that an upload was created with. Each of its parts must have a checksum of that kind.
pub fn algorithm_of(upload: &Upload) -> Result<Option<Algorithm>> {
    let plan = Metadata::decode(upload.attributes())?.checksum_plan;
    Ok(plan.map(|(algorithm, _)| algorithm))
}

/// Whether `x-amz-checksum-type` asks for a composite checksum, or `None` without that header.
pub fn wants_composite(request: &Request) -> Result<Option<bool>> {
    let Some(kind) = request.header("x-amz-checksum-type") else {
        return Ok(None);
    };
    for is_composite in [true, false] {
        if kind.eq_ignore_ascii_case(kind_name(is_composite)) {
            return Ok(Some(is_composite));
        }
    }
    Code::InvalidRequest.fail("x-amz-checksum-type must be COMPOSITE or FULL_OBJECT")
}

/// Writes what ListParts and ListMultipartUploads both say about an upload.
pub fn describe(xml: &mut Xml, upload: &impl UploadFacts, bucket_owner: &str) -> Result<()> {
    let metadata = Metadata::decode(upload.attributes())?;
    xml.field("UploadId", UploadId(upload.id()))
        .person("Initiator", &metadata.owner)
        .person("Owner", bucket_owner)
        .field("StorageClass", "STANDARD");
    if let Some((algorithm, is_composite)) = metadata.checksum_plan {
        xml.field("ChecksumAlgorithm", algorithm.name())
            .field("ChecksumType", kind_name(is_composite));
    }
    Ok(())
}
