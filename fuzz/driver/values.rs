//! The names and values that requests are made of. There are few of each, so that requests meet each other's objects.

use super::choices::Choices;

/// The users' names, which are also their access keys. They are ordered by how much they may do with the buckets.
pub const OWNER: &str = "owner";
pub const WRITER: &str = "writer";
pub const READER: &str = "reader";
pub const STRANGER: &str = "stranger";
pub const USERS: [&str; 4] = [OWNER, WRITER, READER, STRANGER];

pub const SECRET: &str = "a-secret-for-tests";
pub const REGION: &str = "north";
/// It appears only in `Host` headers, and is never looked up.
pub const DOMAIN: &str = "s3.test";
pub const BUCKETS: [&str; 3] = ["first", "second", "third.bucket"];

const KEYS: [&str; 8] = [
    "a",
    "b",
    "folder/a",
    "folder/b",
    "folder/",
    "/../x//y",
    " <é&>+%?\"",
    "\u{1}\r\n\0\u{ffff}",
];

pub const DATES: [&str; 4] = [
    "Sun, 06 Nov 1994 08:49:37 GMT",
    "Fri, 31 Dec 9999 23:59:59 GMT",
    "Thu, 01 Jan 1970 00:00:00 GMT",
    "1994-11-06T08:49:37Z",
];

/// Texts at the edges of what a number may be.
pub const NUMBERS: [&str; 14] = [
    "1",
    "0",
    "2",
    "1000",
    "1001",
    "10000",
    "10001",
    "65535",
    "65536",
    "4294967296",
    "18446744073709551615",
    "18446744073709551616",
    "-1",
    "",
];

/// Sizes at the edges of blocks, chunks and I/O buffers.
const PAYLOAD_SIZES: [usize; 10] = [5, 0, 1, 64, 4095, 4096, 4097, 65_536, 65_537, 262_145];
/// The smallest part that may have another behind it.
pub const FULL_PART_BYTES: usize = 5 << 20;

pub fn user(choices: &mut Choices) -> &'static str {
    if choices.one_in(8) { choices.pick(&USERS) } else { OWNER }
}

pub fn bucket(choices: &mut Choices) -> &'static str {
    match choices.number(0..=31) {
        ..24 => BUCKETS[0],
        24..31 => choices.pick(&BUCKETS[1..]),
        _ => choices.pick(&["no_such_name", "x", "127.0.0.1"]),
    }
}

/// A key is never empty, but may be too long.
pub fn key(choices: &mut Choices) -> String {
    match choices.number(0..=31) {
        ..30 => choices.pick(&KEYS).into(),
        30 => "k".repeat(choices.number(1023..=1025)),
        _ => format!("k{}", choices.text(16)),
    }
}

/// A text that a key may start with, or be compared with.
pub fn key_fragment(choices: &mut Choices) -> String {
    let key = key(choices);
    let characters = choices.number(0..=8);
    key.chars().take(characters).collect()
}

pub fn payload(choices: &mut Choices) -> Vec<u8> {
    let bytes = choices.pick(&PAYLOAD_SIZES);
    payload_of_size(choices, bytes)
}

/// A pattern whose period is a prime, so that a block in the wrong place shows.
pub fn payload_of_size(choices: &mut Choices, bytes: usize) -> Vec<u8> {
    let mut period: Vec<u8> = (0..251).collect();
    period.rotate_left(choices.number(0..=250));
    let mut payload = period.repeat(bytes.div_ceil(period.len()));
    payload.truncate(bytes);
    payload
}

/// Writes every character that is not a letter or a digit as a reference.
pub fn escaped_for_xml(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_ascii_alphanumeric() {
            escaped.push(character);
        } else {
            escaped.push_str(&format!("&#{};", u32::from(character)));
        }
    }
    escaped
}
