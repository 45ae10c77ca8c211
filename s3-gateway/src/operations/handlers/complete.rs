//! CompleteMultipartUpload.

use kantele_runtime::Device;
use kantele_store::{Description, Error as StoreError, Part, Upload};
use percent_encoding::utf8_percent_encode;

use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::assembly::{Assembled, Manifest, assemble};
use crate::operations::rules::conditions;
use crate::operations::rules::expiration::with_expiration_of;
use crate::operations::rules::pacing::drop_in_slices;
use crate::operations::rules::uploads::{self, UploadId};
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::{ESCAPED_IN_PATH, Request};
use crate::protocol::time;
use crate::protocol::xml::Xml;
use crate::transport::body::{Document, Expected, RequestBody, xml_response};

pub async fn upload<D: Device>(
    context: &Context<'_, D>,
    body: &mut RequestBody<'_>,
    bucket: &AuthorisedBucket,
) -> Result<Response> {
    // The checksum in this request's headers is the object's. Only `Content-MD5` describes its body.
    let claimed = Expected::of(context.request)?;
    let of_body = Expected {
        md5: claimed.md5,
        ..Expected::default()
    };
    let document = Document::receive_with(context, body, of_body).await?;

    let metadata = match complete(context, bucket, &document, &claimed).await {
        Ok(metadata) => metadata,
        // A client that did not see the answer asks again.
        Err(error) if error.code == Code::NoSuchUpload => completed_earlier(context, bucket).ok_or(error)?,
        Err(error) => return Err(error),
    };
    let response = answer(context.request, &metadata);
    // The object may be gone already, and then has no expiry.
    let Ok(object) = bucket.current_object(context) else {
        return Ok(response);
    };
    Ok(with_expiration_of(response, context, bucket, &object, &metadata))
}

/// Turns the upload into its object, and returns the object's metadata.
async fn complete<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    document: &Document,
    claimed: &Expected,
) -> Result<Metadata> {
    let upload = bucket.current_upload(context)?;
    let manifest: Manifest = document.parse().await?;
    // Each look-up has a snapshot of its own. The commit checks that none of the parts has changed since.
    let find_part = |number| {
        let snapshot = context.store().snapshot();
        let first = snapshot.parts(&upload, number).next();
        first.filter(|part| part.number() == number)
    };
    let parts = match manifest.find_parts(find_part).await {
        Ok(parts) => parts,
        Err(error) => {
            // Parts are also missing if another request has ended the upload meanwhile.
            bucket.current_upload(context)?;
            return Err(error);
        }
    };
    let outcome = commit(context, &upload, &parts, claimed).await;
    drop_in_slices(parts).await;
    outcome
}

async fn commit<D: Device>(
    context: &Context<'_, D>,
    upload: &Upload,
    parts: &[Part],
    claimed: &Expected,
) -> Result<Metadata> {
    let begun = Metadata::decode(upload.attributes())?;
    let assembled = assemble(parts, begun.checksum_plan).await?;
    check_size_and_type(context.request, &assembled)?;
    check_checksum(claimed, assembled.checksum.as_ref())?;

    let metadata = Metadata {
        etag: Some(assembled.etag),
        checksum: assembled.checksum,
        part_checksums: assembled.part_checksums,
        headers: begun.headers,
        tags: begun.tags,
        upload_id: Some(upload.id()),
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    let condition = conditions::for_write(context.request);
    let store = context.store();
    match store.complete_upload(upload, parts, description, condition).await {
        Ok(()) => Ok(metadata),
        Err(StoreError::Changed) => Code::InvalidPart.fail("A part was uploaded again meanwhile"),
        Err(error) => Err(error.into()),
    }
}

fn check_size_and_type(request: &Request, assembled: &Assembled) -> Result<()> {
    let bytes = assembled.bytes;
    let claimed_bytes = request.header_number("x-amz-mp-object-size")?;
    if claimed_bytes.is_some_and(|claimed| claimed != bytes) {
        return Code::InvalidRequest.fail(format!(
            "The parts have {bytes} bytes, which is not x-amz-mp-object-size"
        ));
    }
    if let Some(wants_composite) = uploads::wants_composite(request)?
        && let Some(checksum) = &assembled.checksum
        && wants_composite != (checksum.parts > 0)
    {
        return Code::BadDigest.fail("x-amz-checksum-type is not the type that the upload was created with");
    }
    Ok(())
}

fn check_checksum(claimed: &Expected, computed: Option<&Checksum>) -> Result<()> {
    let (Some(algorithm), Some(text)) = (claimed.algorithm, &claimed.value) else {
        return Ok(());
    };
    let name = algorithm.name();
    let Some(computed) = computed.filter(|computed| computed.algorithm == algorithm) else {
        return Code::InvalidRequest.fail(format!("The upload was not created with the algorithm {name}"));
    };
    // A composite checksum may come with or without the number of its parts.
    let matches_with_count = *text == computed.to_string();
    let matches_without = Checksum::parse(algorithm, text).is_ok_and(|claimed| claimed.value == computed.value);
    if !matches_with_count && !matches_without {
        return Code::BadDigest.fail(format!(
            "The {name} you specified did not match the calculated checksum"
        ));
    }
    Ok(())
}

/// The metadata of the request's object, if the upload that the request names has made that object.
fn completed_earlier<D: Device>(context: &Context<'_, D>, bucket: &AuthorisedBucket) -> Option<Metadata> {
    let UploadId(id) = UploadId::of(context.request)?;
    let object = bucket.current_object(context).ok()?;
    let metadata = Metadata::decode_summary(object.attributes()).ok()?;
    (metadata.upload_id == Some(id)).then_some(metadata)
}

fn answer(request: &Request, metadata: &Metadata) -> Response {
    let mut document = Xml::new("CompleteMultipartUploadResult");
    document
        .field("Location", utf8_percent_encode(&request.path, ESCAPED_IN_PATH))
        .field("Bucket", &request.bucket)
        .key(&request.key)
        .optional("ETag", metadata.etag);
    if let Some(checksum) = &metadata.checksum {
        document
            .field(checksum.algorithm.element(), checksum)
            .field("ChecksumType", checksum.kind());
    }
    xml_response(&mut document)
}
