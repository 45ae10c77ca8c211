//! Parsing and printing tokens. A token's fields are hex numbers of fixed width, joined by colons.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use crate::address::{Port, as_gid};
use crate::endpoint::RECORD_DIGITS;
use crate::field::{TokenError, hex_field, is_hex};
use crate::headers::{DIAL_HEADER, HEADER};

/// A span of a client's memory. In a token that was parsed, `address + bytes` does not overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub address: u64,
    pub bytes: u64,
    /// The remote key under which the memory is registered. Shared memory has none, and gives 0.
    pub key: u32,
}

/// How the server reaches a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// cuObject: the DC target of this number.
    Dc { port: Port, number: u32 },
    /// hipobj-rc-v3: an RDMA CM listener, which the server dials.
    Dial(SocketAddr),
    /// elbencho's shim: the queue pair that was connected beforehand for the session of this id.
    Paired(u128),
    /// Kantele's own: the shared memory that was handed over under this id. The window's address is an offset in it.
    Shm(u128),
}

impl Peer {
    /// The transport's name in statistics and logs.
    pub fn transport(self) -> &'static str {
        match self {
            Self::Dc { .. } => "dc",
            Self::Dial(_) => "rc",
            Self::Paired(_) => "shim",
            Self::Shm(_) => "shm",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub peer: Peer,
    pub window: Window,
}

impl Token {
    fn checked(peer: Peer, window: Window) -> Result<Self, TokenError> {
        if window.address.checked_add(window.bytes).is_none() {
            return Err(TokenError::Malformed);
        }
        Ok(Self { peer, window })
    }

    /// The header that carries this token.
    pub fn header(&self) -> &'static str {
        match self.peer {
            Peer::Dial(_) => DIAL_HEADER,
            Peer::Dc { .. } | Peer::Paired(_) | Peer::Shm(_) => HEADER,
        }
    }

    /// Parses the value of [`DIAL_HEADER`].
    pub fn parse_dial(text: &str) -> Result<Self, TokenError> {
        let fields: Vec<&str> = text.split(':').collect();
        let [ip, port, key, address, bytes] = fields[..] else {
            return Err(TokenError::Malformed);
        };
        let ip = Ipv6Addr::from_bits(hex_field(ip, 32)?).to_canonical();
        let listener = SocketAddr::new(ip, hex_field(port, 4)?);
        let window = Window {
            address: hex_field(address, 16)?,
            bytes: hex_field(bytes, 16)?,
            key: hex_field(key, 8)?,
        };
        Self::checked(Peer::Dial(listener), window)
    }

    /// Parses the value of [`HEADER`], whose scheme shows only in its shape.
    pub fn parse(text: &str) -> Result<Self, TokenError> {
        let fields: Vec<&str> = text.split(':').collect();
        match fields[..] {
            ["rc", ref rest @ ..] => Self::parse_paired(rest),
            ["shm", ref rest @ ..] => Self::parse_shm(rest),
            [record] | [record, _, _] if is_hex(record, RECORD_DIGITS) => Err(TokenError::HipObjectV1),
            [encoded] => Self::parse_base64(encoded),
            // Ceph's proposal for libfabric can have as many fields as cuObject's token.
            [_, _, "ofi1", ..] => Err(TokenError::UnknownScheme),
            _ => Self::parse_cu_object(&fields),
        }
    }

    fn parse_paired(fields: &[&str]) -> Result<Self, TokenError> {
        let [session, address, bytes, key] = fields else {
            return Err(TokenError::Malformed);
        };
        let window = Window {
            address: hex_field(address, 16)?,
            bytes: hex_field(bytes, 8)?,
            key: hex_field(key, 8)?,
        };
        Self::checked(Peer::Paired(hex_field(session, 32)?), window)
    }

    fn parse_shm(fields: &[&str]) -> Result<Self, TokenError> {
        let [id, offset, bytes] = fields else {
            return Err(TokenError::Malformed);
        };
        let window = Window {
            address: hex_field(offset, 16)?,
            bytes: hex_field(bytes, 16)?,
            key: 0,
        };
        Self::checked(Peer::Shm(hex_field(id, 32)?), window)
    }

    fn parse_base64(encoded: &str) -> Result<Self, TokenError> {
        let decoded = BASE64_STANDARD.decode(encoded).map_err(|_| TokenError::UnknownScheme)?;
        match str::from_utf8(&decoded) {
            // A text with a colon is not taken for base64 again, so this recurses only once.
            Ok(text) if text.contains(':') => Self::parse(text),
            _ => Err(TokenError::UnknownScheme),
        }
    }

    fn parse_cu_object(fields: &[&str]) -> Result<Self, TokenError> {
        let [address, bytes, key, lid, number, is_global, gid, suffix @ ..] = fields else {
            return Err(TokenError::UnknownScheme);
        };
        if !matches!(suffix.len(), 0 | 2) {
            return Err(TokenError::UnknownScheme);
        }

        let gid = Ipv6Addr::from_bits(hex_field(gid, 32)?);
        let port = Port {
            lid: hex_field(lid, 4)?,
            gid: match *is_global {
                "1" => Some(gid),
                "0" => None,
                _ => return Err(TokenError::Malformed),
            },
        };
        let number = hex_field(number, 6)?;

        let mut window = Window {
            address: hex_field(address, 16)?,
            bytes: hex_field(bytes, 8)?,
            key: hex_field(key, 8)?,
        };
        // Older SDKs name the part of the buffer that they mean in a suffix.
        if let [address, bytes] = suffix {
            window.address = hex_field(address, 16)?;
            window.bytes = hex_field(bytes, 16)?;
        }
        Self::checked(Peer::Dc { port, number }, window)
    }
}

/// A window of cuObject or of the shim must have at most `u32::MAX` bytes to be printed.
impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Window { address, bytes, key } = self.window;
        match self.peer {
            Peer::Dc { port, number } => {
                let lid = port.lid;
                let is_global = u8::from(port.gid.is_some());
                let gid = port.gid.unwrap_or(Ipv6Addr::UNSPECIFIED).to_bits();
                write!(
                    formatter,
                    "{address:016x}:{bytes:08x}:{key:08x}:{lid:04x}:{number:06x}:{is_global}:{gid:032x}"
                )
            }
            Peer::Dial(listener) => {
                let ip = as_gid(listener.ip()).to_bits();
                let port = listener.port();
                write!(formatter, "{ip:032x}:{port:04x}:{key:08x}:{address:016x}:{bytes:016x}")
            }
            Peer::Paired(session) => write!(formatter, "rc:{session:032x}:{address:016x}:{bytes:08x}:{key:08x}"),
            Peer::Shm(id) => write!(formatter, "shm:{id:032x}:{address:016x}:{bytes:016x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::endpoint::Endpoint;

    const CU_OBJECT: &str = "00007f3a40000000:00800000:0001b2c3:0000:00011a:1:00000000000000000000ffffc000020a";
    const DIAL: &str = "00000000000000000000ffffc000020a:4705:0001b2c3:00007f3a40000000:0000000000800000";
    const RECORD: &str = "011a01000000000000000000000000ffffc000020ac3b20100000000403a7f00000000800000000000010000";
    const GID: Ipv6Addr = std::net::Ipv4Addr::new(192, 0, 2, 10).to_ipv6_mapped();
    const WINDOW: Window = Window {
        address: 0x7f3a_4000_0000,
        bytes: 8 << 20,
        key: 0x1b2c3,
    };

    #[test]
    fn cu_objects_token_parses_in_each_form_and_prints() {
        let port = Port { lid: 0, gid: Some(GID) };
        let token = Token {
            peer: Peer::Dc { port, number: 0x11a },
            window: WINDOW,
        };
        assert_eq!(Token::parse(CU_OBJECT), Ok(token));
        assert_eq!(token.to_string(), CU_OBJECT);
        assert_eq!(Token::parse(&BASE64_STANDARD.encode(CU_OBJECT)), Ok(token));

        let suffixed = Token::parse(&format!("{CU_OBJECT}:0000000000001000:0000000000000020")).unwrap();
        let named_part = Window {
            address: 0x1000,
            bytes: 0x20,
            ..WINDOW
        };
        assert_eq!(suffixed.window, named_part);
    }

    #[test]
    fn the_other_dialects_parse_and_print() {
        let dial = Token {
            peer: Peer::Dial("192.0.2.10:18181".parse().unwrap()),
            window: WINDOW,
        };
        assert_eq!(Token::parse_dial(DIAL), Ok(dial));
        assert_eq!(dial.to_string(), DIAL);

        let paired = Token {
            peer: Peer::Paired(7 << 100),
            window: WINDOW,
        };
        assert_eq!(Token::parse(&paired.to_string()), Ok(paired));

        let shm = Token {
            peer: Peer::Shm(9 << 100),
            window: Window { key: 0, ..WINDOW },
        };
        assert_eq!(Token::parse(&shm.to_string()), Ok(shm));
    }

    #[test]
    fn the_shims_record_parses_and_prints() {
        let endpoint = Endpoint {
            queue_pair: 0x11a,
            gid: GID,
            port: 1,
            lid: 0,
        };
        assert_eq!(Endpoint::parse(RECORD), Ok(endpoint));
        assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
    }

    #[test]
    fn unknown_schemes_are_told_from_bad_fields() {
        use TokenError::*;
        let cases = [
            (RECORD.into(), HipObjectV1),
            (format!("{RECORD}:00:00"), HipObjectV1),
            ("10:20:ofi1:verbs:a:b:c".into(), UnknownScheme),
            ("tomorrow".into(), UnknownScheme),
            (String::new(), UnknownScheme),
            ("rc:1".into(), Malformed),
            (CU_OBJECT.replace("00800000", "+0800000"), Malformed),
            (CU_OBJECT.replace(":1:", ":2:"), Malformed),
            (CU_OBJECT.replace("00007f3a40000000", "ffffffffffffffff"), Malformed),
        ];
        for (text, expected) in cases {
            assert_eq!(Token::parse(&text), Err(expected), "{text}");
        }
    }

    /// One of the samples, in which up to two characters have been replaced by one.
    fn mangled(random: &mut fastrand::Rng) -> String {
        let sample = random.choice([CU_OBJECT, DIAL, RECORD]).unwrap();
        let start = random.usize(..sample.len());
        let end = sample.len().min(start + random.usize(..3));
        let replacement = random.choice(['0', 'f', ':', 'é', '-']).unwrap();
        format!("{}{replacement}{}", &sample[..start], &sample[end..])
    }

    #[test]
    fn mangled_tokens_never_panic_and_what_parses_prints_back() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut parsed = [0; 3];
        for _ in 0..20_000 {
            let text = mangled(&mut random);
            if let Ok(token) = Token::parse(&text) {
                assert_eq!(Token::parse(&token.to_string()), Ok(token));
                parsed[0] += 1;
            }
            if let Ok(token) = Token::parse_dial(&text) {
                assert_eq!(token.to_string(), text);
                parsed[1] += 1;
            }
            if let Ok(endpoint) = Endpoint::parse(&text) {
                assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
                parsed[2] += 1;
            }
        }
        assert!(parsed.iter().all(|&count| count > 100), "too few parsed: {parsed:?}");
    }
}
