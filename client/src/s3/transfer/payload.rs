//! Where an upload's bytes come from, and where a download's bytes go. Either is cut into parts from its front.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;

use crate::s3::error::Error;
use crate::s3::limits::to_usize;
use crate::s3::memory::{Span, SpanMut, take_front, total_bytes};

/// A range of a file.
pub struct FileSpan<'a> {
    pub file: &'a File,
    pub range: Range<u64>,
}

impl FileSpan<'_> {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Splits the first `bytes` off, and keeps the rest.
    fn take_front(&mut self, bytes: u64) -> Self {
        assert!(bytes <= self.len());
        let front = self.range.start..self.range.start + bytes;
        self.range.start = front.end;
        Self {
            file: self.file,
            range: front,
        }
    }
}

/// The bytes of an upload, or of one of its parts.
pub enum UploadSource<'a> {
    /// Memory that the route reaches.
    Direct(Span<'a>),
    /// Spans that are gathered in staging memory first.
    Staged(Vec<Span<'a>>),
    /// A file, which is read into staging memory first.
    File(FileSpan<'a>),
}

impl<'a> UploadSource<'a> {
    pub fn memory(span: Span<'a>) -> Self {
        if span.is_direct() {
            Self::Direct(span)
        } else {
            Self::Staged(vec![span])
        }
    }

    pub fn pieces(spans: Vec<Span<'a>>) -> Self {
        match <[_; 1]>::try_from(spans) {
            Ok([only]) => Self::memory(only),
            Err(spans) => Self::Staged(spans),
        }
    }

    /// The whole of a file, or of a block device.
    pub fn file(mut file: &'a File) -> Result<Self, Error> {
        let end = file.seek(SeekFrom::End(0));
        let range = 0..end.map_err(Error::system("find the file's size"))?;
        Ok(Self::File(FileSpan { file, range }))
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Direct(span) => span.len() as u64,
            Self::Staged(spans) => total_bytes(spans) as u64,
            Self::File(span) => span.len(),
        }
    }

    /// Whether the bytes pass the processor, which can then make a checksum of them.
    pub(super) fn is_seen_by_processor(&self) -> bool {
        match self {
            Self::Direct(span) => span.gpu().is_none(),
            Self::Staged(_) | Self::File(_) => true,
        }
    }

    /// Splits off the first `bytes_max`, or all that is left.
    pub(super) fn take_front(&mut self, bytes_max: u64) -> Self {
        let bytes = self.len().min(bytes_max);
        match self {
            Self::Direct(span) => Self::Direct(span.take_front(to_usize(bytes))),
            Self::Staged(spans) => Self::Staged(take_front(spans, to_usize(bytes), Span::len, Span::take_front)),
            Self::File(span) => Self::File(span.take_front(bytes)),
        }
    }
}

/// The room for a download, or for one of its parts.
pub enum DownloadSink<'a> {
    /// Memory that the route reaches.
    Direct(SpanMut<'a>),
    /// Spans that are filled from staging memory.
    Staged(Vec<SpanMut<'a>>),
    /// A file, which is written from staging memory.
    File(FileSpan<'a>),
}

impl<'a> DownloadSink<'a> {
    pub fn memory(span: SpanMut<'a>) -> Self {
        if span.as_span().is_direct() {
            Self::Direct(span)
        } else {
            Self::Staged(vec![span])
        }
    }

    pub fn pieces(spans: Vec<SpanMut<'a>>) -> Self {
        match <[_; 1]>::try_from(spans) {
            Ok([only]) => Self::memory(only),
            Err(spans) => Self::Staged(spans),
        }
    }

    /// A file from its start on, with room for any object.
    pub fn file(file: &'a File) -> Self {
        let range = 0..u64::MAX;
        Self::File(FileSpan { file, range })
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Direct(span) => span.len() as u64,
            Self::Staged(spans) => total_bytes(spans.iter().map(SpanMut::as_span)) as u64,
            Self::File(span) => span.len(),
        }
    }

    /// Splits off the first `bytes_max`, or all that is left.
    pub(super) fn take_front(&mut self, bytes_max: u64) -> Self {
        let bytes = self.len().min(bytes_max);
        match self {
            Self::Direct(span) => Self::Direct(span.take_front(to_usize(bytes))),
            Self::Staged(spans) => Self::Staged(take_front(spans, to_usize(bytes), SpanMut::len, SpanMut::take_front)),
            Self::File(span) => Self::File(span.take_front(bytes)),
        }
    }
}
