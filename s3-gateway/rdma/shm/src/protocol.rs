//! What is said on the socket.
//!
//! A client connects, and sends a greeting with a sealed memfd. The server answers with a line: an id for tokens, or
//! `!` and a reason. The grant lasts as long as the connection. The server closes its end only when it will not touch
//! the memory again.

use kantele_token::hex_field;

const MAGIC: &[u8; 8] = b"KANTSHM1";
const ACCESS_KEY_BYTES_MAX: usize = 128;
/// A greeting is the magic, and then the one access key that may name the memory, padded with NULs.
pub const GREETING_BYTES: usize = MAGIC.len() + ACCESS_KEY_BYTES_MAX;

pub fn greeting(access_key: &str) -> Vec<u8> {
    let mut greeting = [MAGIC, access_key.as_bytes()].concat();
    greeting.resize(GREETING_BYTES, 0);
    greeting
}

/// The access key that a greeting names, unless the greeting is malformed.
pub fn access_key_of(greeting: &[u8]) -> Option<&[u8]> {
    if greeting.len() != GREETING_BYTES {
        return None;
    }
    let padded = greeting.strip_prefix(MAGIC)?;
    padded.split(|&byte| byte == 0).next()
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
