//! Uploading an object: by one PUT, or as a multipart upload whose parts run side by side.

use std::os::unix::fs::FileExt;

use http::Method;

use super::multipart::Multipart;
use super::object::ObjectCall;
use super::parallel::run_parts;
use super::payload::UploadSource;
use super::put_part::{StoredPart, UploadChecksum, put_part};
use super::report::Report;
use crate::s3::error::Error;
use crate::s3::http::S3Request;
use crate::s3::limits::{UPLOAD_PART_BYTES_MIN, UPLOAD_PARTS_MAX, to_usize};
use crate::s3::memory::{Memory, Span, gather};

/// A part that must be larger than the config says is a multiple of this.
const PART_GROWTH_BYTES: u64 = 1 << 20;

/// What the parts of one upload have in common.
struct ObjectUpload<'a> {
    call: &'a ObjectCall<'a>,
    object_bytes: u64,
    part_bytes: u64,
    checksum: UploadChecksum,
}

/// Stores the source as the call's object.
pub fn upload(call: &ObjectCall<'_>, source: UploadSource<'_>) -> Result<Report, Error> {
    let config = &call.link.config;
    let checksum = if call.sends_checksums && source.is_seen_by_processor() {
        UploadChecksum::Crc64Nvme
    } else {
        UploadChecksum::None
    };
    let upload = ObjectUpload {
        call,
        object_bytes: source.len(),
        part_bytes: part_bytes(config.part_bytes as u64, source.len()),
        checksum,
    };
    if upload.object_bytes > upload.part_bytes {
        return upload.in_parts(source);
    }
    let stored = upload.send_part(source, call.request(Method::PUT))?;
    Ok(upload.report(stored.etag, stored.fallback))
}

/// The size of an upload's parts: the wanted size, or more where S3's limits on parts need that.
fn part_bytes(wanted_bytes: u64, object_bytes: u64) -> u64 {
    let to_fit_count = object_bytes.div_ceil(UPLOAD_PARTS_MAX);
    let to_fit_count = to_fit_count.next_multiple_of(PART_GROWTH_BYTES);
    wanted_bytes.max(UPLOAD_PART_BYTES_MIN).max(to_fit_count)
}

impl ObjectUpload<'_> {
    fn report(&self, etag: String, fallback: Option<String>) -> Report {
        Report {
            bytes: self.object_bytes,
            object_bytes: self.object_bytes,
            etag,
            fallback,
            unchecked_bytes: 0,
        }
    }

    /// Makes a multipart upload, and aborts it if it cannot be completed.
    fn in_parts(&self, source: UploadSource<'_>) -> Result<Report, Error> {
        let upload = Multipart::create(self.call, self.checksum)?;
        self.send_parts_and_complete(source, &upload)
            .inspect_err(|_| upload.abort())
    }

    fn send_parts_and_complete(&self, mut source: UploadSource<'_>, upload: &Multipart<'_>) -> Result<Report, Error> {
        let link = self.call.link;
        let part_count = self.object_bytes.div_ceil(self.part_bytes);
        assert!(part_count <= UPLOAD_PARTS_MAX);
        let parts = (0..to_usize(part_count)).map(|index| (index + 1, source.take_front(self.part_bytes)));
        let stored = run_parts(&link.helpers, parts, link.config.in_flight, |(number, part)| {
            self.send_part(part, upload.part_request(number))
        })?;
        assert_eq!(source.len(), 0);

        let etag = upload.complete(&stored)?;
        let first_fallback = stored.into_iter().find_map(|part| part.fallback);
        Ok(self.report(etag, first_fallback))
    }

    fn send_part(&self, part: UploadSource<'_>, request: S3Request) -> Result<StoredPart, Error> {
        let bytes = part.len();
        let stored = send_part(self.call, part, request, self.checksum)?;
        (self.call.progress)(bytes, self.object_bytes);
        Ok(stored)
    }
}

/// Sends one part, through staging memory if the route cannot reach the part itself.
pub fn send_part(
    call: &ObjectCall<'_>,
    part: UploadSource<'_>,
    request: S3Request,
    checksum: UploadChecksum,
) -> Result<StoredPart, Error> {
    let bytes = to_usize(part.len());
    let put = |window: &Span<'_>| put_part(window, request, checksum);
    match part {
        UploadSource::Direct(span) => put(&span),
        UploadSource::Staged(spans) => call.staging.lend(bytes, spans.iter().find_map(Span::gpu), |staging| {
            gather(&spans, front_of(staging, bytes))?;
            put(&Span::new(staging, ..bytes)?.via(call.link))
        }),
        UploadSource::File(span) => call.staging.lend(bytes, None, |staging| {
            let read = span.file.read_exact_at(front_of(staging, bytes), span.range.start);
            read.map_err(Error::system("read the file"))?;
            put(&Span::new(staging, ..bytes)?.via(call.link))
        }),
    }
}

fn front_of(staging: &mut Memory, bytes: usize) -> &mut [u8] {
    &mut staging.as_mut_slice().expect("staging memory is on the host")[..bytes]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_within_the_limits_of_s3() {
        assert_eq!(part_bytes(1, 100 << 20), 5 << 20);
        assert_eq!(part_bytes(16 << 20, UPLOAD_PARTS_MAX * (16 << 20)), 16 << 20);
        assert_eq!(part_bytes(16 << 20, UPLOAD_PARTS_MAX * (16 << 20) + 1), 17 << 20);
    }
}
