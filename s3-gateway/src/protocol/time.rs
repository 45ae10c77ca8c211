//! Wall-clock time, in milliseconds since 1970, and the ways in which S3 writes it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::tz::Offset;

/// The end of the year 9998, within what every format here can write.
const MS_MAX: u64 = 253_370_764_799_000;

fn to_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(MS_MAX))
}

pub fn now_ms() -> u64 {
    to_ms(SystemTime::now())
}

pub fn http_date(ms: u64) -> String {
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_millis(ms.min(MS_MAX)))
}

pub fn parse_http_date(text: &str) -> Option<u64> {
    // botocore writes the zone of a `Date` header as an offset.
    httpdate::parse_http_date(&text.replace("-0000", "GMT").replace("+0000", "GMT"))
        .ok()
        .map(to_ms)
}

fn timestamp(ms: u64) -> Timestamp {
    Timestamp::from_millisecond(ms.min(MS_MAX).cast_signed()).expect("it is in range")
}

/// In whole seconds, so that a listing agrees with `Last-Modified`.
pub fn iso_date(ms: u64) -> String {
    format!("{:.3}", timestamp(ms / 1000 * 1000))
}

pub fn amz_date(ms: u64) -> String {
    timestamp(ms).strftime("%Y%m%dT%H%M%SZ").to_string()
}

pub fn parse_amz_date(text: &str) -> Option<u64> {
    let shaped = text.len() == 16 && text.as_bytes()[8] == b'T' && text.as_bytes()[..8].iter().all(u8::is_ascii_digit);
    let civil: jiff::civil::DateTime = text.strip_suffix('Z').filter(|_| shaped)?.parse().ok()?;
    Offset::UTC.to_timestamp(civil).ok()?.as_millisecond().try_into().ok()
}
