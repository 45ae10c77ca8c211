//! Control messages. All have 64 bytes, and those that a message does not use may hold anything.

use std::fmt;

use crate::{field, put};

pub const MESSAGE_BYTES: usize = 64;
/// For TCP and for UDP.
pub const IP_PORT: u16 = 2051;
/// In the hello's reserved field, where the stock client sends zero.
const EXTENSION_OFFER: [u8; 4] = *b"KNT1";
const EXTENSION_ACCEPTED: u16 = 0x4b31;
const TAGS: [&[u8; 6]; 17] = [
    b"Chello", b"Shello", b"Creg__", b"SregOk", b"CUnreg", b"SunrOk", b"Cclose", b"Sclose", b"C_DIE!", b"S_RIP!",
    b"C_LOG_", b"SC_KAL", b"C_Rebt", b"Ssorry", b"SC_UNK", b"C_DP>S", b"S_DP>C",
];

/// A text field, padded with NULs or full. It prints quoted and escaped, since a client chose it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Keeps what fits, up to the first NUL.
    pub fn clipped(text: impl AsRef<[u8]>) -> Self {
        let mut bytes = [0; N];
        bytes
            .iter_mut()
            .zip(text.as_ref().iter().take_while(|&&byte| byte != 0))
            .for_each(|(to, from)| *to = *from);
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn lossy(&self) -> String {
        String::from_utf8_lossy(self.as_bytes()).into_owned()
    }

    fn at(message: &[u8], offset: usize) -> Self {
        Self::clipped(&message[offset..offset + N])
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lossy().fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceDescription {
    /// One byte short of its field, which must end in a NUL.
    pub name: Text<31>,
    pub block_bytes: u32,
    pub blocks: u64,
    pub in_flight_max: u16,
    /// The server accepts the extension that the client offered.
    pub is_extended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    /// The name of a POSIX shared memory object.
    pub name: Text<24>,
    /// Where the client maps it. For the ring this is a dummy.
    pub address: u64,
    pub blocks: u32,
    pub index: u16,
    /// False for the ring.
    pub is_data: bool,
}

impl Registration {
    fn decode(message: &[u8]) -> Self {
        Self {
            name: Text::at(message, 8),
            address: u64::from_le_bytes(field(message, 32)),
            blocks: u32::from_le_bytes(field(message, 40)),
            index: u16::from_le_bytes(field(message, 44)),
            is_data: field(message, 46) != [0, 0],
        }
    }

    fn encode(&self, message: &mut [u8]) {
        put(message, 8, &self.name.0);
        put(message, 32, &self.address.to_le_bytes());
        put(message, 40, &self.blocks.to_le_bytes());
        put(message, 44, &self.index.to_le_bytes());
        put(message, 46, &u16::from(self.is_data).to_le_bytes());
    }

    /// In a reply the result takes the place of the length. The stock client aborts on any but 0.
    pub fn accepted(self) -> Self {
        Self {
            address: 0,
            blocks: 0,
            ..self
        }
    }

    /// Only for a client that speaks the extension.
    pub fn refused(self) -> Self {
        Self {
            address: 0,
            blocks: u32::MAX,
            ..self
        }
    }

    pub fn is_accepted(&self) -> bool {
        self.blocks == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Hello {
        cookie: Text<8>,
        client: Text<8>,
        device: Text<16>,
        offers_extension: bool,
    },
    HelloReply(DeviceDescription),
    Register(Registration),
    RegisterReply(Registration),
    Unregister(Registration),
    UnregisterReply(Registration),
    Close {
        device: Text<16>,
    },
    CloseReply {
        device: Text<16>,
    },
    Die,
    DieReply,
    Log(Text<56>),
    LogReply,
    Reboot,
    UnknownReply,
    /// The client's doorbell.
    Submitted,
    /// The server's doorbell.
    Completed,
    Unknown(u8),
}

impl Message {
    pub fn decode(bytes: &[u8; MESSAGE_BYTES]) -> Self {
        match bytes[6] ^ 0x40 {
            0 => Self::Hello {
                cookie: Text::at(bytes, 8),
                client: Text::at(bytes, 16),
                device: Text::at(bytes, 24),
                offers_extension: field(bytes, 40) == EXTENSION_OFFER,
            },
            1 => Self::HelloReply(DeviceDescription {
                name: Text::at(bytes, 8),
                block_bytes: u32::from_le_bytes(field(bytes, 44)),
                blocks: u64::from_le_bytes(field(bytes, 48)),
                in_flight_max: u16::from_le_bytes(field(bytes, 56)),
                is_extended: u16::from_le_bytes(field(bytes, 58)) == EXTENSION_ACCEPTED,
            }),
            2 => Self::Register(Registration::decode(bytes)),
            3 => Self::RegisterReply(Registration::decode(bytes)),
            4 => Self::Unregister(Registration::decode(bytes)),
            5 => Self::UnregisterReply(Registration::decode(bytes)),
            6 => Self::Close {
                device: Text::at(bytes, 8),
            },
            7 => Self::CloseReply {
                device: Text::at(bytes, 8),
            },
            8 => Self::Die,
            9 => Self::DieReply,
            10 => Self::Log(Text::at(bytes, 8)),
            11 => Self::LogReply,
            12 => Self::Reboot,
            14 => Self::UnknownReply,
            15 => Self::Submitted,
            16 => Self::Completed,
            number => Self::Unknown(number),
        }
    }

    fn number(&self) -> u8 {
        match self {
            Self::Hello { .. } => 0,
            Self::HelloReply(_) => 1,
            Self::Register(_) => 2,
            Self::RegisterReply(_) => 3,
            Self::Unregister(_) => 4,
            Self::UnregisterReply(_) => 5,
            Self::Close { .. } => 6,
            Self::CloseReply { .. } => 7,
            Self::Die => 8,
            Self::DieReply => 9,
            Self::Log(_) => 10,
            Self::LogReply => 11,
            Self::Reboot => 12,
            Self::UnknownReply => 14,
            Self::Submitted => 15,
            Self::Completed => 16,
            Self::Unknown(number) => *number,
        }
    }

    pub fn encode(&self) -> [u8; MESSAGE_BYTES] {
        let mut message = [0; MESSAGE_BYTES];
        let bytes = &mut message[..];
        put(bytes, 0, *TAGS.get(usize::from(self.number())).unwrap_or(&b"??????"));
        put(bytes, 6, &[0x40 ^ self.number(), b'0']);
        match self {
            Self::Hello {
                cookie,
                client,
                device,
                offers_extension,
            } => {
                put(bytes, 8, &cookie.0);
                put(bytes, 16, &client.0);
                put(bytes, 24, &device.0);
                put(bytes, 40, if *offers_extension { &EXTENSION_OFFER } else { &[] });
            }
            Self::HelloReply(description) => {
                put(bytes, 8, &description.name.0);
                // A descriptor that the client only requires to be positive.
                put(bytes, 40, &1i32.to_le_bytes());
                put(bytes, 44, &description.block_bytes.to_le_bytes());
                put(bytes, 48, &description.blocks.to_le_bytes());
                put(bytes, 56, &description.in_flight_max.to_le_bytes());
                put(
                    bytes,
                    58,
                    &(EXTENSION_ACCEPTED * u16::from(description.is_extended)).to_le_bytes(),
                );
            }
            Self::Register(registration)
            | Self::RegisterReply(registration)
            | Self::Unregister(registration)
            | Self::UnregisterReply(registration) => registration.encode(bytes),
            Self::Close { device } | Self::CloseReply { device } => put(bytes, 8, &device.0),
            Self::Log(text) => put(bytes, 8, &text.0),
            Self::Submitted | Self::Completed => put(bytes, 16, &1u32.to_le_bytes()),
            Self::Die | Self::DieReply | Self::LogReply | Self::Reboot | Self::UnknownReply | Self::Unknown(_) => {}
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_decode_and_survive_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..5000u32 {
            let mut bytes = [0; MESSAGE_BYTES];
            random.fill(&mut bytes);
            bytes[6] = 0x40 ^ u8::try_from(round % 20).unwrap();
            let message = Message::decode(&bytes);
            assert_eq!(Message::decode(&message.encode()), message);
        }
    }

    #[test]
    fn text_ends_at_its_first_nul_and_prints_escaped() {
        assert_eq!(Text::<8>::clipped(b"11\0junk"), Text::clipped("11"));
        assert_eq!(format!("{:?}", Text::<4>::clipped("a\nbcdef")), r#""a\nbc""#);
    }
}
