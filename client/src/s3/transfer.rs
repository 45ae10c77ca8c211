//! Cutting a payload into parts, and running several at once.
#![expect(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::Method;
use kantele_rdma::to_usize;
use serde::Deserialize;

use super::http::{Request, with_retries};
use super::part::{Moved, Part};
use super::{Client, Error, Memory};

const PARTS_MAX: u64 = 10_000;
const UPLOAD_PART_BYTES_MIN: u64 = 5 << 20;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    pub bytes: u64,
    /// The size of the whole object.
    pub object_bytes: u64,
    pub etag: String,
    /// Why some of the payload went by HTTP, though another transport was chosen.
    pub fallback: Option<String>,
    /// Of a download: the bytes that went by RDMA, and for whose arrival there is only the server's word.
    /// See [`DownloadCheck`](super::DownloadCheck).
    pub unchecked_bytes: u64,
}

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// From this offset on. A download has the memory to itself.
    Direct(&'a Memory, usize),
    Staged(&'a Memory, usize),
    File(&'a File),
}

pub struct Transfer<'a> {
    pub client: &'a Client,
    pub bucket: &'a str,
    pub key: &'a str,
    pub payload: Payload<'a>,
    /// With the bytes of a part that has been moved, and those of all.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

#[derive(Deserialize)]
struct Begun {
    #[serde(rename = "UploadId")]
    id: String,
}

#[derive(Deserialize)]
struct Completed {
    #[serde(rename = "ETag")]
    etag: String,
}

fn first_fallback(parts: Vec<Moved>) -> Option<String> {
    parts.into_iter().find_map(|part| part.fallback)
}

impl Transfer<'_> {
    fn request(&self, method: Method) -> Request {
        Request::new(method, self.bucket, self.key)
    }

    /// Runs `work` on each part of `span`, with its index, and returns the results in order. A failure stops the rest.
    fn on_each_part(
        &self,
        span: Range<u64>,
        part_bytes: u64,
        work: impl Fn(u64, Range<u64>) -> Result<Moved, Error> + Sync,
    ) -> Result<Vec<Moved>, Error> {
        let (count, next, results) = (
            (span.end - span.start).div_ceil(part_bytes),
            AtomicU64::new(0),
            Mutex::new(Vec::new()),
        );
        let worker = || {
            while let Some(index) = Some(next.fetch_add(1, Relaxed)).filter(|index| *index < count) {
                let start = span.start + index * part_bytes;
                let result =
                    work(index, start..span.end.min(start + part_bytes)).inspect_err(|_| next.store(count, Relaxed));
                results.lock().unwrap().push((index, result));
            }
        };
        std::thread::scope(|scope| {
            // With fewer threads it is only slower.
            (1..count.min(self.client.0.config.in_flight as u64))
                .for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, worker)));
            worker();
        });
        let mut results = results.into_inner().unwrap();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    fn with_staging(
        &self,
        bytes: usize,
        work: impl FnOnce(&mut Memory) -> Result<Moved, Error>,
    ) -> Result<Moved, Error> {
        let mut staging = self.client.take_staging(bytes)?;
        if let Payload::Staged(memory, _) = self.payload {
            memory.gpu().inspect(|gpu| staging.pin_for(gpu));
        }
        let moved = work(&mut staging);
        self.client.keep_staging(staging);
        moved
    }

    fn sends_checksums(&self) -> bool {
        self.client.0.config.sends_checksums
            && !matches!(self.payload, Payload::Direct(memory, _) if memory.gpu().is_some())
    }

    fn upload_part(&self, request: Request, span: Range<u64>, total: u64) -> Result<Moved, Error> {
        let (start, bytes) = (to_usize(span.start), to_usize(span.end - span.start));
        let moved = match self.payload {
            Payload::Direct(memory, base) => {
                // SAFETY: the memory is borrowed, so nothing writes to it.
                unsafe { Part::new(memory, base + start..base + start + bytes) }.upload(request, self.sends_checksums())
            }
            payload => self.with_staging(bytes, |staging| {
                let target = &mut staging.as_mut_slice().expect("it is on the host")[..bytes];
                match payload {
                    Payload::File(file) => file
                        .read_exact_at(target, span.start)
                        .map_err(Error::system("read the file"))?,
                    Payload::Staged(memory, base) | Payload::Direct(memory, base) => {
                        memory.read(base + start, target)?
                    }
                }
                Part::of(staging, bytes).upload(request, self.sends_checksums())
            }),
        };
        moved.inspect(|_| (self.progress)(bytes as u64, total))
    }

    pub fn upload(&self, bytes: u64) -> Result<Report, Error> {
        let http = &self.client.0.http;
        let report = |etag, fallback| Report {
            bytes,
            object_bytes: bytes,
            etag,
            fallback,
            unchecked_bytes: 0,
        };
        let part_bytes = (self.client.0.config.part_bytes as u64).max(UPLOAD_PART_BYTES_MIN);
        let part_bytes = part_bytes.max(bytes.div_ceil(PARTS_MAX).next_multiple_of(1 << 20));
        if bytes <= part_bytes {
            return self
                .upload_part(self.request(Method::PUT), 0..bytes, bytes)
                .map(|moved| report(moved.etag, moved.fallback));
        }
        let begin = self.request(Method::POST).parameter("uploads", "");
        let begin = begin.optional(
            "x-amz-checksum-algorithm",
            self.sends_checksums().then_some("CRC64NVME"),
        );
        let Begun { id } = http.call(&begin)?.document()?;
        let request = |method| self.request(method).parameter("uploadId", &id);
        let upload = || {
            let parts = self.on_each_part(0..bytes, part_bytes, |index, span| {
                self.upload_part(
                    request(Method::PUT).parameter("partNumber", &(index + 1).to_string()),
                    span,
                    bytes,
                )
            })?;
            let manifest = manifest(&parts);
            let Completed { etag } =
                with_retries(|| http.send(&request(Method::POST), manifest.as_bytes())?.document())?;
            Ok(report(etag, first_fallback(parts)))
        };
        // If the abort fails too, the upload expires on the server.
        upload().inspect_err(|_| drop(http.send(&request(Method::DELETE), &[])))
    }

    fn download_part(&self, request: Request, offset: u64, span: Range<u64>) -> Result<Moved, Error> {
        let (start, bytes, offset) = (
            to_usize(span.start),
            to_usize(span.end - span.start),
            offset + span.start,
        );
        if let Payload::Direct(memory, base) = self.payload {
            // SAFETY: a download has the memory to itself, and its parts do not overlap.
            return unsafe { Part::new(memory, base + start..base + start + bytes) }.download(request, offset);
        }
        self.with_staging(bytes, |staging| {
            let moved = Part::of(staging, bytes).download(request, offset)?;
            let source = &staging.as_slice().expect("it is on the host")[..moved.bytes];
            match self.payload {
                Payload::File(file) => file
                    .write_all_at(source, span.start)
                    .map_err(Error::system("write the file"))?,
                Payload::Staged(memory, base) | Payload::Direct(memory, base) => {
                    // SAFETY: as above.
                    let on_host = unsafe { memory.span_mut(base + start..base + start + source.len()) };
                    on_host.into_iter().for_each(|target| target.copy_from_slice(source));
                    memory.gpu().map_or(Ok(()), |gpu| gpu.write(base + start, source))?;
                }
            }
            Ok(moved)
        })
    }

    /// Up to `room` bytes from `offset` on. The first part tells the size, and the others must be of its version.
    pub fn download(&self, offset: u64, room: u64) -> Result<Report, Error> {
        let part_bytes = self.client.0.config.part_bytes as u64;
        let first = (room > 0).then(|| self.download_part(self.request(Method::GET), offset, 0..room.min(part_bytes)));
        let first = match first {
            // No range of an empty object is valid, nor one that starts at an object's end.
            None | Some(Err(Error::Service { status: 416, .. })) => {
                let report = self.client.head(self.bucket, self.key)?;
                let is_at_end = room == 0 || report.object_bytes == offset;
                return if is_at_end {
                    Ok(report)
                } else {
                    Err(first.and_then(Result::err).expect("it has failed"))
                };
            }
            Some(first) => first?,
        };
        let bytes = room.min(first.total - offset);
        (self.progress)(first.bytes as u64, bytes);
        let rest = self.on_each_part(first.bytes as u64..bytes, part_bytes, |_, span| {
            let moved = self.download_part(self.request(Method::GET).header("if-match", &first.etag), offset, span)?;
            (self.progress)(moved.bytes as u64, bytes);
            if moved.total == first.total {
                Ok(moved)
            } else {
                Err(Error::Protocol("the object's size has changed"))
            }
        })?;
        Ok(Report {
            bytes,
            object_bytes: first.total,
            etag: first.etag,
            unchecked_bytes: first.unchecked_bytes + rest.iter().map(|part| part.unchecked_bytes).sum::<u64>(),
            fallback: first.fallback.or(first_fallback(rest)),
        })
    }
}

fn manifest(parts: &[Moved]) -> String {
    let entries = parts.iter().zip(1..).map(|(part, number)| {
        let checksum = part
            .checksum
            .iter()
            .map(|value| format!("<ChecksumCRC64NVME>{value}</ChecksumCRC64NVME>"));
        let (etag, checksum) = (quick_xml::escape::escape(&part.etag), checksum.collect::<String>());
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag>{checksum}</Part>")
    });
    format!(
        "<CompleteMultipartUpload>{}</CompleteMultipartUpload>",
        entries.collect::<String>()
    )
}
