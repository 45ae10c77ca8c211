//! Wall-clock time, in milliseconds since 1970, and the ways in which S3 writes it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::tz::Offset;

/// The end of the year 9998. Every format here can write that time, and later times are written as that one.
pub const MS_MAX: u64 = 253_370_764_799_000;

/// A time before 1970 becomes zero.
fn to_ms(time: SystemTime) -> u64 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(since) => since.as_millis().try_into().unwrap_or(MS_MAX),
        Err(_) => 0,
    }
}

fn to_timestamp(ms: u64) -> Timestamp {
    Timestamp::from_millisecond(ms.min(MS_MAX).cast_signed()).expect("a timestamp holds any time up to MS_MAX")
}

pub fn now_ms() -> u64 {
    to_ms(SystemTime::now())
}

/// Writes a time for an HTTP header: `Sun, 06 Nov 1994 08:49:37 GMT`.
pub fn http_date(ms: u64) -> String {
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(ms.min(MS_MAX)))
}

/// Reads a time from an HTTP header.
pub fn parse_http_date(text: &str) -> Option<u64> {
    // botocore writes the zone of a `Date` header as an offset.
    let standard = text.replace("-0000", "GMT").replace("+0000", "GMT");
    httpdate::parse_http_date(&standard).ok().map(to_ms)
}

/// Writes a time for an XML document: `1994-11-06T08:49:37.000Z`.
pub fn iso_date(ms: u64) -> String {
    // Without its fraction of a second, so that a listing agrees with `Last-Modified`.
    let whole_seconds_ms = ms / 1000 * 1000;
    format!("{:.3}", to_timestamp(whole_seconds_ms))
}

/// Reads a time from an XML document.
pub fn parse_iso_date(text: &str) -> Option<u64> {
    let time: jiff::Timestamp = text.parse().ok()?;
    time.as_millisecond().try_into().ok()
}

/// Writes a time as SigV4 does: `19941106T084937Z`.
pub fn amz_date(ms: u64) -> String {
    to_timestamp(ms).strftime("%Y%m%dT%H%M%SZ").to_string()
}

/// Reads a time as SigV4 writes it. A text that is accepted starts with the eight digits of its day.
pub fn parse_amz_date(text: &str) -> Option<u64> {
    // The library reads many other forms of ISO 8601 too.
    let [day @ .., b'T', _, _, _, _, _, _, b'Z'] = text.as_bytes() else {
        return None;
    };
    if day.len() != 8 || !day.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let civil: jiff::civil::DateTime = text.strip_suffix('Z')?.parse().ok()?;
    let timestamp = Offset::UTC.to_timestamp(civil).ok()?;
    timestamp.as_millisecond().try_into().ok()
}
