//! Byte ranges.

use std::ops::Range;

use crate::protocol::error::{Code, Result};

/// Digits only. A number too large to hold is as good as the largest.
pub fn decimal(text: &str) -> Option<u64> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().unwrap_or(u64::MAX))
}

fn bounds(header: &str) -> Option<(&str, &str)> {
    header.trim().strip_prefix("bytes=")?.split_once('-')
}

/// `None` for a header that is to be ignored, as S3 ignores malformed ones and lists of ranges.
pub fn for_read(header: &str, size: u64) -> Result<Option<Range<u64>>> {
    let range = bounds(header).and_then(|bounds| match bounds {
        ("", suffix) => Some(size.saturating_sub(decimal(suffix)?)..size),
        (first, "") => Some(decimal(first)?..size),
        (first, last) => Some((decimal(first)?, decimal(last)?))
            .filter(|(first, last)| first <= last)
            .map(|(first, last)| first..size.min(last.saturating_add(1))),
    });
    if range.as_ref().is_some_and(Range::is_empty) {
        // AWS's CRT clients ask for a range first, and learn from the detail that an object is empty.
        let error = Code::InvalidRange
            .because("The requested range is not satisfiable")
            .with_detail("ActualObjectSize", size);
        return Err(error.with_header("content-range", format_args!("bytes */{size}")));
    }
    Ok(range)
}

pub fn for_copy(header: &str, size: u64) -> Result<Range<u64>> {
    match bounds(header).map(|(first, last)| (decimal(first), decimal(last))) {
        Some((Some(first), Some(last))) if first <= last && last < size => Ok(first..last + 1),
        Some((Some(first), Some(last))) if first <= last => {
            Code::InvalidRange.fail(format!("The range is not inside the source, which has {size} bytes"))
        }
        _ => Code::InvalidArgument.fail("x-amz-copy-source-range must be of the form bytes=first-last"),
    }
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
