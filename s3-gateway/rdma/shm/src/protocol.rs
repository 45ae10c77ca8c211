//! What is said on the socket.
//!
//! A client connects, and sends a greeting with its files. The server answers with a line: an id for tokens, or `!` and
//! a reason. The grant lasts as long as the connection. The server closes its end only when it will not touch the memory
//! again.

use kantele_token::hex_field;

const MAGIC_BYTES: usize = 8;
const ACCESS_KEY_BYTES_MAX: usize = 128;
/// A greeting is the magic, and then the one access key that may name the memory, padded with NULs.
pub const GREETING_BYTES: usize = MAGIC_BYTES + ACCESS_KEY_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// The greeting comes with a sealed memfd. The server writes to it only before it answers a request.
    Sealed,
    /// The greeting comes with any file in memory, and with a [`Fence`](crate::Fence). Devices may read straight into
    /// the memory, so a stalled device can write to it after a 503, for as long as the fence counts a transfer.
    Fenced,
}

impl Version {
    fn magic(self) -> &'static [u8; MAGIC_BYTES] {
        match self {
            Self::Sealed => b"KANTSHM1",
            Self::Fenced => b"KANTSHM2",
        }
    }
}

pub fn greeting(version: Version, access_key: &str) -> Vec<u8> {
    let mut greeting = [version.magic(), access_key.as_bytes()].concat();
    greeting.resize(GREETING_BYTES, 0);
    greeting
}

/// The version and the access key that a greeting names, unless the greeting is malformed.
pub fn parse_greeting(greeting: &[u8]) -> Option<(Version, &[u8])> {
    if greeting.len() != GREETING_BYTES {
        return None;
    }
    let (magic, padded) = greeting.split_at(MAGIC_BYTES);
    let versions = [Version::Sealed, Version::Fenced];
    let version = versions.into_iter().find(|version| version.magic() == magic)?;
    let access_key = padded.split(|&byte| byte == 0).next()?;
    Some((version, access_key))
}

/// The server's answer to a greeting.
#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// With the id by which tokens name the memory.
    Granted(u128),
    /// With the reason.
    Refused(String),
}

impl Answer {
    pub fn to_line(&self) -> String {
        match self {
            Self::Granted(id) => format!("{id:032x}\n"),
            Self::Refused(reason) => format!("!{reason}\n"),
        }
    }

    /// Parses a line, unless it is no answer.
    pub fn parse(line: &str) -> Option<Self> {
        let line = line.trim_end();
        match line.strip_prefix('!') {
            Some(reason) => Some(Self::Refused(reason.into())),
            None => hex_field(line, 32).ok().map(Self::Granted),
        }
    }
}
