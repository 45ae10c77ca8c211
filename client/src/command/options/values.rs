//! Parsers for the values of options.

use std::num::ParseIntError;
use std::time::Duration;

/// Each prefix means 1024 times the one before it.
const UNIT_PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];
const SECONDS_MAX: f64 = 1e9;

/// Parses a number of bytes, as 4096, 4k, 8Mi, 8MiB or 1.5G. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    size_in_bytes(text).ok_or_else(|| "give a number of bytes, such as 4096, 64k, 8Mi or 1.5G".into())
}

fn size_in_bytes(text: &str) -> Option<usize> {
    let unit_start = text.find(|letter: char| letter.is_ascii_alphabetic());
    let (number, unit) = text.split_at(unit_start.unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let prefix = unit.strip_suffix('i').unwrap_or(unit);
    let power = UNIT_PREFIXES.iter().position(|known| *known == prefix)?;

    // Whole numbers keep a large size exact. What is left of a byte is dropped.
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let bytes = digits.checked_mul(1 << (10 * power))? / scale;
    let is_part_of_a_byte = power == 0 && !digits.is_multiple_of(scale);
    usize::try_from(bytes).ok().filter(|_| !is_part_of_a_byte)
}

/// Parses a number of seconds, which may have a fraction.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(seconds) if (0.0..=SECONDS_MAX).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds".into()),
    }
}

/// Parses a DC key: in hex behind `0x`, and else in decimal.
pub fn parse_key(text: &str) -> Result<u64, ParseIntError> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        assert_eq!(parse_size("0"), Ok(0));
        assert_eq!(parse_size("512b"), Ok(512));
        assert_eq!(parse_size("4k"), Ok(4096));
        assert_eq!(parse_size("8MiB"), Ok(8 << 20));
        assert_eq!(parse_size("1 GB"), Ok(1 << 30));
        assert_eq!(parse_size("8Mi"), Ok(8 << 20));
        assert_eq!(parse_size("1.5G"), Ok(3 << 29));
        assert_eq!(parse_size("0.1k"), Ok(102));
        for text in ["", "k", ".", "1.5", "1,5m", "1.2.3m", "-1", "4x", "99999999999t"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }
}
