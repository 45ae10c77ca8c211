//! Parsers for the values of options.

use std::num::ParseIntError;
use std::time::Duration;

/// Each prefix means 1024 times the one before it.
const UNIT_PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];
const SECONDS_MAX: f64 = 1e9;

/// Parses a number of bytes, as 4096, 4k or 8MiB. Units are powers of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    size_in_bytes(text).ok_or_else(|| "give a whole number, with k, m, g or t behind it if you like".into())
}

fn size_in_bytes(text: &str) -> Option<usize> {
    let digit_count = text.bytes().take_while(u8::is_ascii_digit).count();
    let (digits, unit) = text.split_at(digit_count);
    let number: usize = digits.parse().ok()?;

    let unit = unit.trim().to_ascii_lowercase();
    let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
    let power = UNIT_PREFIXES.iter().position(|known| *known == prefix)?;
    number.checked_mul(1 << (10 * power))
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
        for text in ["", "k", "1.5m", "-1", "4x", "99999999999t"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }
}
