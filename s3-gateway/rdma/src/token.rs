//! The text with which a client names a window of its memory, in each dialect.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use base64::Engine as _;

/// cuObject, the shim, and shared memory.
pub const HEADER: &str = "x-amz-rdma-token";
/// hipobj-rc-v3.
pub const DIAL_HEADER: &str = "x-amz-rc-rdma-token";
pub const REPLY: &str = "x-amz-rdma-reply";
pub const DIAL_REPLY: &str = "x-amz-rc-rdma-reply";
pub const BYTES_MOVED: &str = "x-amz-rdma-bytes-transferred";
/// Ours: why a token was declined.
pub const DECLINE_REASON: &str = "x-kantele-rdma-declined";

/// Ours: a signed GET of this key tells in headers what the target has.
pub mod discovery {
    pub const BUCKET: &str = ".kantele";
    pub const KEY: &str = "transports";
    /// A list of `dc`, `rc` and `shim`.
    pub const DIALECTS: &str = "x-kantele-rdma-dialects";
    /// A list of the MTUs of the devices that serve `dc`, or of all devices if none does.
    pub const MTUS: &str = "x-kantele-rdma-mtu";
    /// A path, percent-encoded.
    pub const SOCKET: &str = "x-kantele-shm-socket";
}

pub fn as_gid(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub address: u64,
    pub bytes: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub lid: u16,
    /// `None` routes by the LID alone, which only InfiniBand can.
    pub gid: Option<Ipv6Addr>,
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid {
            Some(gid) => gid.to_canonical().fmt(formatter),
            None => write!(formatter, "LID {}", self.lid),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// cuObject: a DC target.
    Dc { port: Port, number: u32 },
    /// hipobj-rc-v3: an RDMA CM listener.
    Dial(SocketAddr),
    /// elbencho's shim: a queue pair that was connected beforehand.
    Paired(u128),
    /// Ours: memory that was handed over on a Unix socket. The window's address is an offset in it.
    Shared(u128),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub peer: Peer,
    pub window: Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the RDMA token's fields are malformed")]
    Malformed,
    #[error("hipObject's first dialect connects too late to work")]
    HipObjectV1,
    #[error("the RDMA token is of an unknown scheme")]
    UnknownScheme,
}

impl Peer {
    pub fn transport(self) -> &'static str {
        match self {
            Self::Dc { .. } => "dc",
            Self::Dial(_) => "rc",
            Self::Paired(_) => "shim",
            Self::Shared(_) => "shm",
        }
    }
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn hex_field<T: TryFrom<u128>>(text: &str, digits: usize) -> Result<T, TokenError> {
    let number = (text.len() == digits && is_hex(text))
        .then(|| u128::from_str_radix(text, 16).ok())
        .flatten();
    number
        .and_then(|number| number.try_into().ok())
        .ok_or(TokenError::Malformed)
}

impl Token {
    fn new(peer: Peer, address: u64, bytes: u64, key: u32) -> Result<Self, TokenError> {
        address
            .checked_add(bytes)
            .map(|_| Self {
                peer,
                window: Window { address, bytes, key },
            })
            .ok_or(TokenError::Malformed)
    }

    /// The value of [`DIAL_HEADER`].
    pub fn parse_dial(text: &str) -> Result<Self, TokenError> {
        let [ip, port, key, address, bytes] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(TokenError::Malformed);
        };
        let listener = SocketAddr::new(
            Ipv6Addr::from_bits(hex_field(ip, 32)?).to_canonical(),
            hex_field(port, 4)?,
        );
        Self::new(
            Peer::Dial(listener),
            hex_field(address, 16)?,
            hex_field(bytes, 16)?,
            hex_field(key, 8)?,
        )
    }

    /// The value of [`HEADER`].
    pub fn parse(text: &str) -> Result<Self, TokenError> {
        let fields: Vec<&str> = text.split(':').collect();
        match fields[..] {
            ["rc", session, address, bytes, key] => Self::new(
                Peer::Paired(hex_field(session, 32)?),
                hex_field(address, 16)?,
                hex_field(bytes, 8)?,
                hex_field(key, 8)?,
            ),
            ["shm", id, offset, bytes] => Self::new(
                Peer::Shared(hex_field(id, 32)?),
                hex_field(offset, 16)?,
                hex_field(bytes, 16)?,
                0,
            ),
            ["rc" | "shm", ..] => Err(TokenError::Malformed),
            [record] | [record, _, _] if record.len() == 2 * Endpoint::BYTES && is_hex(record) => {
                Err(TokenError::HipObjectV1)
            }
            [encoded] => match base64::prelude::BASE64_STANDARD.decode(encoded).map(String::from_utf8) {
                Ok(Ok(decoded)) if decoded.contains(':') => Self::parse(&decoded),
                _ => Err(TokenError::UnknownScheme),
            },
            [_, _, "ofi1", ..] => Err(TokenError::UnknownScheme),
            [address, bytes, key, lid, number, global, gid, ref suffix @ ..] if matches!(suffix.len(), 0 | 2) => {
                let gid = Ipv6Addr::from_bits(hex_field(gid, 32)?);
                let gid = match global {
                    "1" => Some(gid),
                    "0" => None,
                    _ => return Err(TokenError::Malformed),
                };
                let peer = Peer::Dc {
                    port: Port {
                        lid: hex_field(lid, 4)?,
                        gid,
                    },
                    number: hex_field(number, 6)?,
                };
                let own = (hex_field(address, 16)?, hex_field(bytes, 8)?);
                // Older SDKs name the part of the buffer that they mean in a suffix.
                let (address, bytes) = if let [address, bytes] = suffix {
                    (hex_field(address, 16)?, hex_field(bytes, 16)?)
                } else {
                    own
                };
                Self::new(peer, address, bytes, hex_field(key, 8)?)
            }
            _ => Err(TokenError::UnknownScheme),
        }
    }

    pub fn header(&self) -> &'static str {
        if matches!(self.peer, Peer::Dial(_)) {
            DIAL_HEADER
        } else {
            HEADER
        }
    }
}

/// For cuObject and the shim, a window has at most `u32::MAX` bytes.
impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Window { address, bytes, key } = self.window;
        match self.peer {
            Peer::Dc {
                port: Port { lid, gid },
                number,
            } => {
                let (global, gid) = (u8::from(gid.is_some()), gid.map_or(0, Ipv6Addr::to_bits));
                write!(
                    formatter,
                    "{address:016x}:{bytes:08x}:{key:08x}:{lid:04x}:{number:06x}:{global}:{gid:032x}"
                )
            }
            Peer::Dial(listener) => {
                let (ip, port) = (as_gid(listener.ip()).to_bits(), listener.port());
                write!(formatter, "{ip:032x}:{port:04x}:{key:08x}:{address:016x}:{bytes:016x}")
            }
            Peer::Shared(id) => write!(formatter, "shm:{id:032x}:{address:016x}:{bytes:016x}"),
            Peer::Paired(session) => write!(formatter, "rc:{session:032x}:{address:016x}:{bytes:08x}:{key:08x}"),
        }
    }
}

/// One end of an RC connection, as the shim exchanges it in hipObject's packed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub queue_pair: u32,
    pub gid: Ipv6Addr,
    pub port: u8,
    pub lid: u16,
}

impl Endpoint {
    const BYTES: usize = 44;

    pub fn parse(text: &str) -> Result<Self, TokenError> {
        let mut record = [0; Self::BYTES];
        hex::decode_to_slice(text, &mut record).map_err(|_| TokenError::Malformed)?;
        let [1, q0, q1, q2, 0, ref rest @ .., port, lid0, lid1] = record else {
            return Err(TokenError::Malformed);
        };
        let gid = Ipv6Addr::from(*rest.first_chunk::<16>().expect("the record has a GID"));
        Ok(Self {
            queue_pair: u32::from_le_bytes([q0, q1, q2, 0]),
            gid,
            port,
            lid: u16::from_le_bytes([lid0, lid1]),
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The window in the middle of the record is not used for pairing.
        let record = [
            &[1][..],
            &self.queue_pair.to_le_bytes(),
            &self.gid.octets(),
            &[0; 20],
            &[self.port],
            &self.lid.to_le_bytes(),
        ];
        formatter.write_str(&hex::encode(record.concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CU_OBJECT: &str = "00007f3a40000000:00800000:0001b2c3:0000:00011a:1:00000000000000000000ffffc000020a";
    const DIAL: &str = "00000000000000000000ffffc000020a:4705:0001b2c3:00007f3a40000000:0000000000800000";
    const RECORD: &str = "011a01000000000000000000000000ffffc000020ac3b20100000000403a7f00000000800000000000010000";
    const WINDOW: Window = Window {
        address: 0x7f3a_4000_0000,
        bytes: 8 << 20,
        key: 0x1b2c3,
    };

    #[test]
    fn each_dialect_parses_and_prints() {
        let gid = "::ffff:192.0.2.10".parse().unwrap();
        let dc = Token {
            peer: Peer::Dc {
                port: Port { lid: 0, gid: Some(gid) },
                number: 0x11a,
            },
            window: WINDOW,
        };
        assert_eq!((Token::parse(CU_OBJECT), dc.to_string()), (Ok(dc), CU_OBJECT.into()));
        assert_eq!(
            Token::parse(&base64::prelude::BASE64_STANDARD.encode(CU_OBJECT)),
            Ok(dc)
        );
        let suffixed = Token::parse(&format!("{CU_OBJECT}:0000000000001000:0000000000000020")).unwrap();
        assert_eq!(
            suffixed.window,
            Window {
                address: 0x1000,
                bytes: 0x20,
                ..WINDOW
            }
        );

        let dial = Token {
            peer: Peer::Dial("192.0.2.10:18181".parse().unwrap()),
            window: WINDOW,
        };
        assert_eq!((Token::parse_dial(DIAL), dial.to_string()), (Ok(dial), DIAL.into()));
        let paired = Token {
            peer: Peer::Paired(7 << 100),
            window: WINDOW,
        };
        assert_eq!(Token::parse(&paired.to_string()), Ok(paired));

        let shared = Token {
            peer: Peer::Shared(9 << 100),
            window: Window { key: 0, ..WINDOW },
        };
        assert_eq!(Token::parse(&shared.to_string()), Ok(shared));
        let endpoint = Endpoint {
            queue_pair: 0x11a,
            gid,
            port: 1,
            lid: 0,
        };
        assert_eq!(
            (Endpoint::parse(RECORD), Endpoint::parse(&endpoint.to_string())),
            (Ok(endpoint), Ok(endpoint))
        );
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

    #[test]
    fn mangled_tokens_never_panic_and_what_parses_prints_back() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let mut text: Vec<char> = random.choice([CU_OBJECT, DIAL, RECORD]).unwrap().chars().collect();
            let at = random.usize(..text.len());
            text.splice(
                at..(at + random.usize(..3)).min(text.len()),
                random.choice(['0', 'f', ':', 'é', '-']),
            );
            let text: String = text.into_iter().collect();
            Token::parse(&text)
                .into_iter()
                .for_each(|token| assert_eq!(Token::parse(&token.to_string()), Ok(token)));
            Token::parse_dial(&text)
                .into_iter()
                .for_each(|token| assert_eq!(token.to_string(), text));
            Endpoint::parse(&text)
                .into_iter()
                .for_each(|end| assert_eq!(Endpoint::parse(&end.to_string()), Ok(end)));
        }
    }
}
