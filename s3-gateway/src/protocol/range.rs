//! Byte ranges, as headers write them: `bytes=FIRST-LAST`, where `LAST` is included.

use std::ops::Range;

use crate::protocol::error::{Code, Result};

/// Reads a number that is written in digits alone. A number too large for a `u64` is as good as the largest.
pub fn decimal(text: &str) -> Option<u64> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some(text.parse().unwrap_or(u64::MAX))
}

/// The one range that a header asks for.
enum Wanted {
    /// `bytes=FIRST-LAST`, where `first <= last`.
    Between { first: u64, last: u64 },
    /// `bytes=FIRST-`
    From { first: u64 },
    /// `bytes=-COUNT`
    Suffix { count: u64 },
}

impl Wanted {
    /// Returns `None` for a header that is malformed, or that lists several ranges.
    fn parse(header: &str) -> Option<Self> {
        let bounds = header.trim().strip_prefix("bytes=")?;
        match bounds.split_once('-')? {
            ("", count) => Some(Self::Suffix { count: decimal(count)? }),
            (first, "") => Some(Self::From { first: decimal(first)? }),
            (first, last) => {
                let first = decimal(first)?;
                let last = decimal(last)?;
                (first <= last).then_some(Self::Between { first, last })
            }
        }
    }
}

/// The bytes that a `Range` header selects from an object of `size` bytes. The range is never empty.
///
/// Returns `None` for a header that is to be ignored, as S3 ignores malformed ones and lists of ranges.
pub fn for_read(header: &str, size: u64) -> Result<Option<Range<u64>>> {
    let range = match Wanted::parse(header) {
        None => return Ok(None),
        Some(Wanted::Between { first, last }) => first..size.min(last.saturating_add(1)),
        Some(Wanted::From { first }) => first..size,
        Some(Wanted::Suffix { count }) => size.saturating_sub(count)..size,
    };
    if range.is_empty() {
        // AWS's CRT clients ask for a range first, and learn from the detail that an object is empty.
        let error = Code::InvalidRange
            .because("The requested range is not satisfiable")
            .with_detail("ActualObjectSize", size)
            .with_header("content-range", format_args!("bytes */{size}"));
        return Err(error);
    }
    Ok(Some(range))
}

/// The bytes that `x-amz-copy-source-range` selects from a source of `size` bytes. Such a range is never clipped.
pub fn for_copy(header: &str, size: u64) -> Result<Range<u64>> {
    let Some(Wanted::Between { first, last }) = Wanted::parse(header) else {
        return Code::InvalidArgument.fail("x-amz-copy-source-range must be of the form bytes=first-last");
    };
    if last >= size {
        return Code::InvalidRange.fail(format!("The range is not inside the source, which has {size} bytes"));
    }
    Ok(first..last + 1)
}

/// As [`for_copy`]. Without a header, that is the whole object.
pub fn for_copy_or_all(header: Option<&str>, size: u64) -> Result<Range<u64>> {
    header.map_or(Ok(0..size), |header| for_copy(header, size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_clipped_ignored_or_refused() {
        let read = |header, size| for_read(header, size).map_err(|error| error.code);
        for (header, expected) in [
            ("bytes=2-4", 2..5),
            ("bytes=2-", 2..10),
            ("bytes=-3", 7..10),
            ("bytes=-30", 0..10),
            ("bytes=9-99999999999999999999999", 9..10),
        ] {
            assert_eq!(read(header, 10), Ok(Some(expected)), "{header}");
        }
        for header in ["bytes=4-2", "bytes=0-1,3-4", "bytes=-", "items=0-1", "bytes=+1-2", ""] {
            assert_eq!(read(header, 10), Ok(None), "{header}");
        }
        for (header, size) in [("bytes=10-", 10), ("bytes=-0", 10), ("bytes=-5", 0), ("bytes=0-0", 0)] {
            assert_eq!(read(header, size), Err(Code::InvalidRange), "{header}");
        }
    }
}
