//! Control messages. All have 64 bytes, and those that a message does not use may hold anything.

use crate::fields::{field, put};
use crate::text::Text;

/// The size of every control message.
pub const MESSAGE_BYTES: usize = 64;
/// The port of every Gusli server, for TCP and for UDP.
pub const IP_PORT: u16 = 2051;
/// A client offers the extension with this in its hello's reserved field, where the stock client sends zero.
const EXTENSION_OFFER: [u8; 4] = *b"KNT1";
/// A server accepts the extension with this in the flags of its reply.
const EXTENSION_ACCEPTED: u16 = 0x4b31;

/// A message starts with a tag of 6 bytes, its number in a disguise that prints, and the protocol's version.
const NUMBER_OFFSET: usize = 6;
const NUMBER_MASK: u8 = 0x40;
const VERSION: u8 = b'0';
/// Each message's tag, by its number. Tags are for people: a receiver looks at the number alone.
const TAGS: [&[u8; 6]; 17] = [
    b"Chello", b"Shello", b"Creg__", b"SregOk", b"CUnreg", b"SunrOk", b"Cclose", b"Sclose", b"C_DIE!", b"S_RIP!",
    b"C_LOG_", b"SC_KAL", b"C_Rebt", b"Ssorry", b"SC_UNK", b"C_DP>S", b"S_DP>C",
];

/// The server's answer to a hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceDescription {
    /// The device's name. It is one byte short of its field, which must end in a NUL.
    pub name: Text<31>,
    pub block_bytes: u32,
    pub blocks: u64,
    /// The requests that the client may have in flight.
    pub in_flight_max: u16,
    /// Whether the server accepts the extension that the client offered.
    pub is_extended: bool,
}

impl DeviceDescription {
    fn decode(message: &[u8]) -> Self {
        let flags = u16::from_le_bytes(field(message, 58));
        Self {
            name: Text::at(message, 8),
            block_bytes: u32::from_le_bytes(field(message, 44)),
            blocks: u64::from_le_bytes(field(message, 48)),
            in_flight_max: u16::from_le_bytes(field(message, 56)),
            is_extended: flags == EXTENSION_ACCEPTED,
        }
    }

    fn encode(&self, message: &mut [u8]) {
        // The client only requires the descriptor to be positive.
        let descriptor = 1i32;
        let flags = if self.is_extended { EXTENSION_ACCEPTED } else { 0 };
        put(message, 8, self.name.padded());
        put(message, 40, &descriptor.to_le_bytes());
        put(message, 44, &self.block_bytes.to_le_bytes());
        put(message, 48, &self.blocks.to_le_bytes());
        put(message, 56, &self.in_flight_max.to_le_bytes());
        put(message, 58, &flags.to_le_bytes());
    }
}

/// A client's announcement of shared memory: its rings, or a buffer for data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    /// The name of a POSIX shared memory object.
    pub name: Text<24>,
    /// Where the client maps the memory. For the rings this is a dummy.
    pub address: u64,
    /// The memory's length, in the device's blocks. In a reply, the result takes the place of the length.
    pub blocks: u32,
    /// The client's number for the memory, by which it unregisters the memory.
    pub index: u16,
    /// True for a buffer, and false for the rings.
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
        put(message, 8, self.name.padded());
        put(message, 32, &self.address.to_le_bytes());
        put(message, 40, &self.blocks.to_le_bytes());
        put(message, 44, &self.index.to_le_bytes());
        put(message, 46, &u16::from(self.is_data).to_le_bytes());
    }

    /// The reply that accepts this registration. The stock client aborts on any other.
    pub fn accepted(self) -> Self {
        Self {
            address: 0,
            blocks: 0,
            ..self
        }
    }

    /// The reply that refuses this registration. Only a client that speaks the extension may get it.
    pub fn refused(self) -> Self {
        Self {
            address: 0,
            blocks: u32::MAX,
            ..self
        }
    }

    /// Whether this reply accepts its registration.
    pub fn is_accepted(&self) -> bool {
        self.blocks == 0
    }
}

/// A control message. The client asks, and the server answers with the variant that ends in `Reply`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Begins a session with a device.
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
    /// Ends a session. The socket may then say hello again.
    Close {
        device: Text<16>,
    },
    CloseReply {
        device: Text<16>,
    },
    /// Asks the server to exit. Ordinary clients send it on their way out.
    Die,
    DieReply,
    /// A line for the server's log.
    Log(Text<56>),
    LogReply,
    /// Asks the server to close the connection. It has no reply.
    Reboot,
    /// The answer to a message that the server does not know.
    UnknownReply,
    /// The client's doorbell.
    Submitted,
    /// The server's doorbell.
    Completed,
    /// A message with any other number.
    Unknown(u8),
}

impl Message {
    /// Reads a message. Any 64 bytes are one.
    pub fn decode(bytes: &[u8; MESSAGE_BYTES]) -> Self {
        match bytes[NUMBER_OFFSET] ^ NUMBER_MASK {
            0 => Self::Hello {
                cookie: Text::at(bytes, 8),
                client: Text::at(bytes, 16),
                device: Text::at(bytes, 24),
                offers_extension: field(bytes, 40) == EXTENSION_OFFER,
            },
            1 => Self::HelloReply(DeviceDescription::decode(bytes)),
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

    /// Writes the message, with zeros in the bytes that it does not use.
    pub fn encode(&self) -> [u8; MESSAGE_BYTES] {
        let number = self.number();
        let tag = TAGS.get(usize::from(number)).copied().unwrap_or(b"??????");
        let mut message = [0; MESSAGE_BYTES];
        let bytes = &mut message[..];
        put(bytes, 0, tag);
        put(bytes, NUMBER_OFFSET, &[number ^ NUMBER_MASK, VERSION]);
        match self {
            Self::Hello {
                cookie,
                client,
                device,
                offers_extension,
            } => {
                put(bytes, 8, cookie.padded());
                put(bytes, 16, client.padded());
                put(bytes, 24, device.padded());
                if *offers_extension {
                    put(bytes, 40, &EXTENSION_OFFER);
                }
            }
            Self::HelloReply(description) => description.encode(bytes),
            Self::Register(registration)
            | Self::RegisterReply(registration)
            | Self::Unregister(registration)
            | Self::UnregisterReply(registration) => registration.encode(bytes),
            Self::Close { device } | Self::CloseReply { device } => put(bytes, 8, device.padded()),
            Self::Log(text) => put(bytes, 8, text.padded()),
            // A doorbell says that there are new entries.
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
            bytes[NUMBER_OFFSET] = NUMBER_MASK ^ u8::try_from(round % 20).unwrap();
            let message = Message::decode(&bytes);
            assert_eq!(Message::decode(&message.encode()), message);
        }
    }
}
