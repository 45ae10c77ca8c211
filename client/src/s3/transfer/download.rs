//! Downloading a range of an object. The first part tells the object's size and ETag, and the others then run side by
//! side.
//!
//! Invariants:
//! - All bytes of a download that succeeds are of one version: every request after the first names the first's ETag.
//! - No window is offered that is much larger than the bytes which it will get, unless its pages exist already.

use std::os::unix::fs::FileExt;

use http::Method;

use super::get_part::get_part;
use super::object::ObjectCall;
use super::parallel::run_parts;
use super::payload::DownloadSink;
use super::report::Report;
use crate::s3::error::Error;
use crate::s3::limits::to_usize;
use crate::s3::memory::{Memory, SpanMut, scatter};

const PRECONDITION_FAILED: u16 = 412;
const RANGE_NOT_SATISFIABLE: u16 = 416;
/// The most untouched shared memory that is faulted in for an object whose size is not known yet.
const PROBE_BYTES: usize = 256 << 10;

/// Fills the sink with the call's object from `offset` on, as far as the object goes.
pub fn download(call: &ObjectCall<'_>, offset: u64, mut sink: DownloadSink<'_>) -> Result<Report, Error> {
    let room = sink.len();
    if room == 0 {
        return call.head();
    }
    let part_bytes = call.link.config.part_bytes as u64;
    let first_part = sink.take_front(part_bytes);
    let mut report = match fill_part(call, first_part, |window| get_first_part(call, window, offset)) {
        Ok(first) => first,
        // No range of an empty object is valid, nor a range that starts at an object's end. Both are empty downloads.
        Err(error) if error.has_status(RANGE_NOT_SATISFIABLE) => {
            let head = call.head()?;
            let is_at_end = head.object_bytes == offset;
            return if is_at_end { Ok(head) } else { Err(error) };
        }
        Err(error) => return Err(error),
    };
    if let Some(begun_version) = call.begun_version {
        begun_version.get_or_init(|| report.etag.clone());
    }
    let total_bytes = room.min(report.object_bytes - offset);
    (call.progress)(report.bytes, total_bytes);

    let mut rest = sink.take_front(total_bytes - report.bytes);
    let rest_offset = offset + report.bytes;
    let part_count = to_usize(rest.len().div_ceil(part_bytes));
    let parts = (0..part_count).map(|index| {
        let part_offset = rest_offset + index as u64 * part_bytes;
        (part_offset, rest.take_front(part_bytes))
    });
    let later_parts = run_parts(
        &call.link.helpers,
        parts,
        call.link.config.in_flight,
        |(part_offset, part)| {
            let filled = fill_part(call, part, |window| get_later_part(call, window, part_offset, &report))?;
            (call.progress)(filled.bytes, total_bytes);
            Ok(filled)
        },
    )?;
    for part in later_parts {
        report.add_part(part);
    }
    assert_eq!(report.bytes, total_bytes);
    Ok(report)
}

/// Fills one part by `get`, through staging memory if the route cannot reach the part itself.
fn fill_part(
    call: &ObjectCall<'_>,
    part: DownloadSink<'_>,
    get: impl FnOnce(&mut SpanMut<'_>) -> Result<Report, Error>,
) -> Result<Report, Error> {
    let room = to_usize(part.len());
    match part {
        DownloadSink::Direct(mut span) => get(&mut span),
        DownloadSink::Staged(mut spans) => {
            let gpu = spans.iter().find_map(|span| span.as_span().gpu());
            call.staging.lend(room, gpu, |staging| {
                let report = get(&mut SpanMut::new(staging, ..room)?.via(call.link))?;
                scatter(front_of(staging, report.bytes), &mut spans)?;
                Ok(report)
            })
        }

        DownloadSink::File(span) => call.staging.lend(room, None, |staging| {
            let report = get(&mut SpanMut::new(staging, ..room)?.via(call.link))?;
            let data = front_of(staging, report.bytes);
            let written = span.file.write_all_at(data, span.range.start);
            written.map_err(Error::system("write the file"))?;
            Ok(report)
        }),
    }
}

fn front_of(staging: &Memory, bytes: u64) -> &[u8] {
    &staging.as_slice().expect("staging memory is on the host")[..to_usize(bytes)]
}

/// Gets the part that tells the object's size and ETag.
///
/// The client faults in all shared memory that it offers, and the object may be far smaller than the window. So of a
/// window that is still untouched, a probe at the front is offered first, and then only what the object needs.
fn get_first_part(call: &ObjectCall<'_>, window: &mut SpanMut<'_>, offset: u64) -> Result<Report, Error> {
    let get_any_version = |window: &mut SpanMut<'_>| get_part(window, call.versioned_request(Method::GET), offset);
    let probe_bytes = window.as_span().ready_bytes().max(PROBE_BYTES);
    if probe_bytes >= window.len() {
        return get_any_version(window);
    }
    let mut unused = window.reborrow();
    let mut report = get_any_version(&mut unused.take_front(probe_bytes))?;
    let rest_offset = offset + report.bytes;
    let rest_bytes = unused.len().min(to_usize(report.object_bytes - rest_offset));
    if rest_bytes == 0 {
        return Ok(report);
    }
    assert_eq!(report.bytes, probe_bytes as u64);
    match get_later_part(call, &mut unused.take_front(rest_bytes), rest_offset, &report) {
        Ok(rest) => {
            report.add_part(rest);
            Ok(report)
        }
        // The object has been overwritten since the probe. A download of one part does not fail for that.
        Err(error) if error.has_status(PRECONDITION_FAILED) => get_any_version(window),
        Err(error) => Err(error),
    }
}

/// Gets a part of the version that `first` describes. The window ends where that version does, or before.
fn get_later_part(
    call: &ObjectCall<'_>,
    window: &mut SpanMut<'_>,
    offset: u64,
    first: &Report,
) -> Result<Report, Error> {
    let request = call.request(Method::GET).header("if-match", &first.etag);
    let report = get_part(window, request, offset)?;
    if report.object_bytes != first.object_bytes {
        return Err(Error::Protocol("the object's size has changed"));
    }
    assert_eq!(report.bytes, window.len() as u64);
    Ok(report)
}
