//! CompleteMultipartUpload.

use kantele_runtime::Device;
use kantele_store::{Description, Error as StoreError, Part, Upload};
use md5::{Digest, Md5};
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;

use super::multipart::{self, UploadId};
use super::{conditions, listing};
use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::checksum::{Algorithm, Checksum, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::request::{ESCAPED_IN_PATH, Request};
use crate::protocol::time;
use crate::protocol::xml::{self, Xml};
use crate::transport::body::Expected;

/// For all but the last.
const PART_BYTES_MIN: u64 = 5 << 20;

#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default, rename = "Part")]
    parts: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "PartNumber")]
    number: u32,
    #[serde(rename = "ETag")]
    etag: String,
    #[serde(rename = "ChecksumCRC32")]
    crc32: Option<String>,
    #[serde(rename = "ChecksumCRC32C")]
    crc32c: Option<String>,
    #[serde(rename = "ChecksumCRC64NVME")]
    crc64_nvme: Option<String>,
    #[serde(rename = "ChecksumSHA1")]
    sha1: Option<String>,
    #[serde(rename = "ChecksumSHA256")]
    sha256: Option<String>,
}

impl Listed {
    fn describes(&self, stored: &Metadata) -> bool {
        let claimed =
            Algorithm::ALL
                .into_iter()
                .zip([&self.crc32, &self.crc32c, &self.crc64_nvme, &self.sha1, &self.sha256]);
        let mut claimed = claimed
            .filter_map(|(algorithm, value)| Some((algorithm, value.as_deref().filter(|value| !value.is_empty())?)));
        stored
            .etag
            .is_some_and(|etag| etag.unquoted() == self.etag.trim().trim_matches('"'))
            && claimed.all(|(algorithm, value)| {
                Checksum::parse(algorithm, value).is_ok_and(|claimed| Some(claimed) == stored.checksum)
            })
    }
}

async fn find_parts<D: Device>(
    context: &Context<'_, D>,
    upload: &Upload,
    manifest: &[Listed],
) -> Result<(Vec<Part>, Vec<Metadata>)> {
    let (snapshot, mut found) = (context.store().snapshot(), (Vec::new(), Vec::new()));
    let mut stored = snapshot.parts(upload, 0);
    for (index, listed) in manifest.iter().enumerate() {
        let invalid = || {
            Code::InvalidPart.because(format!(
                "Part {} was not uploaded, or its ETag or checksum is another",
                listed.number
            ))
        };
        let part = stored
            .find(|part| u32::from(part.number()) >= listed.number)
            .filter(|part| u32::from(part.number()) == listed.number)
            .ok_or_else(invalid)?;
        let metadata = Some(Metadata::decode(part.attributes())?)
            .filter(|metadata| listed.describes(metadata))
            .ok_or_else(invalid)?;
        if part.content.bytes() < PART_BYTES_MIN && index + 1 < manifest.len() {
            return Code::EntityTooSmall.fail(format!(
                "Part {} is not the last, and has less than {PART_BYTES_MIN} bytes",
                listed.number
            ));
        }
        found.extend([(part, metadata)]);
        listing::pace(index).await;
    }
    Ok(found)
}

/// The object's checksum, and its parts' values. Parts that all carry one kind of CRC give the whole object's even if
/// the upload named none.
async fn join_checksums(
    plan: Option<(Algorithm, bool)>,
    parts: &[Part],
    stored: Vec<Metadata>,
) -> Option<(Checksum, Vec<Vec<u8>>)> {
    let implied =
        || Some((stored.first()?.checksum.as_ref()?.algorithm, false)).filter(|(algorithm, _)| algorithm.combines());
    let (algorithm, composite) = plan.or_else(implied)?;
    let value = |part: Metadata| {
        part.checksum
            .filter(|checksum| checksum.algorithm == algorithm)
            .map(|checksum| checksum.value)
    };
    let values: Vec<Vec<u8>> = stored.into_iter().map(value).collect::<Option<_>>()?;
    if composite {
        let mut hasher = Hasher::new(algorithm);
        values.iter().for_each(|value| hasher.update(value));
        return Some((
            Checksum {
                parts: values.len().try_into().ok()?,
                ..hasher.finish()
            },
            values,
        ));
    }
    let mut whole = Hasher::new(algorithm).finish();
    for (value, part) in values.iter().zip(parts) {
        whole = whole.followed_by(value, part.content.bytes());
        // Each step takes tens of microseconds.
        kantele_runtime::yield_now().await;
    }
    Some((whole, values))
}

/// The headers here describe the object, not the request's body.
fn check_claims(request: &Request, claimed: &Expected, checksum: Option<&Checksum>, bytes: u64) -> Result<()> {
    if request
        .header_number("x-amz-mp-object-size")?
        .is_some_and(|size| size != bytes)
    {
        return Code::InvalidRequest.fail(format!(
            "The parts have {bytes} bytes, which is not x-amz-mp-object-size"
        ));
    } else if multipart::wants_composite(request)?
        .zip(checksum)
        .is_some_and(|(composite, own)| composite != (own.parts > 0))
    {
        return Code::BadDigest.fail("x-amz-checksum-type is not the type that the upload was created with");
    }
    let (Some(algorithm), Some(value)) = (claimed.algorithm, &claimed.value) else {
        return Ok(());
    };
    let Some(own) = checksum.filter(|own| own.algorithm == algorithm) else {
        return Code::InvalidRequest.fail(format!(
            "The upload was not created with the algorithm {}",
            algorithm.name()
        ));
    };
    let matches =
        *value == own.to_string() || Checksum::parse(algorithm, value).is_ok_and(|claimed| claimed.value == own.value);
    if matches {
        Ok(())
    } else {
        Code::BadDigest.fail(format!(
            "The {} you specified did not match the calculated checksum",
            algorithm.name()
        ))
    }
}

fn result(request: &Request, metadata: &Metadata) -> Response {
    let path = utf8_percent_encode(&request.path, ESCAPED_IN_PATH);
    let mut document = Xml::new("CompleteMultipartUploadResult");
    document
        .field("Location", path)
        .field("Bucket", &request.bucket)
        .key(&request.key)
        .optional("ETag", metadata.etag);
    if let Some(checksum) = &metadata.checksum {
        document
            .field(checksum.algorithm.element(), checksum)
            .field("ChecksumType", checksum.kind());
    }
    Response::xml(&mut document)
}

pub async fn upload<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    let request = context.request;
    context.bucket(Access::Write)?;
    let claimed = Expected::of(request)?;
    let document = context
        .body
        .document(
            Expected {
                md5: claimed.md5,
                ..Expected::default()
            },
            context.budget,
        )
        .await?;
    match complete(context, &document, &claimed).await {
        // A client that did not see the answer asks again.
        Err(error) if error.code == Code::NoSuchUpload => match context.object(Access::Write) {
            Ok((_, metadata))
                if metadata.upload_id.is_some() && metadata.upload_id == UploadId::of(request).map(|id| id.0) =>
            {
                Ok(result(request, &metadata))
            }
            _ => Err(error),
        },
        outcome => outcome.map(|metadata| result(request, &metadata)),
    }
}

async fn complete<D: Device>(context: &Context<'_, D>, document: &[u8], claimed: &Expected) -> Result<Metadata> {
    let (request, (upload, begun)) = (context.request, multipart::find(context, Access::Write)?);
    let Manifest { parts: manifest } = xml::parse_body(document).await?;
    if manifest.is_empty() {
        return Code::MalformedXML.fail("An upload needs at least one part");
    } else if !manifest.is_sorted_by(|before, after| before.number < after.number) {
        return Code::InvalidPartOrder.fail("The list of parts was not in ascending order");
    }
    let (parts, stored) = find_parts(context, &upload, &manifest).await?;
    let digest = stored
        .iter()
        .flat_map(|part| part.etag)
        .fold(Md5::new(), |md5, etag| md5.chain_update(etag.digest))
        .finalize()
        .into();
    let etag = Some(Etag {
        digest,
        parts: parts.len().try_into().expect("part numbers are few"),
    });
    let (checksum, part_checksums) = join_checksums(begun.checksum_plan, &parts, stored).await.unzip();
    check_claims(
        request,
        claimed,
        checksum.as_ref(),
        parts.iter().map(|part| part.content.bytes()).sum(),
    )?;

    let (headers, tags, values) = (begun.headers, begun.tags, part_checksums.unwrap_or_default());
    let mut part_checksums = crate::protocol::metadata::PartChecksums::default();
    values.iter().for_each(|value| part_checksums.push(value));
    let metadata = Metadata {
        etag,
        checksum,
        part_checksums,
        headers,
        tags,
        upload_id: Some(upload.id()),
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    match context
        .store()
        .complete_upload(&upload, &parts, description, conditions::for_write(request))
        .await
    {
        Err(StoreError::Changed) => Code::InvalidPart.fail("A part was uploaded again meanwhile"),
        outcome => Ok(outcome.map(|()| metadata)?),
    }
}
