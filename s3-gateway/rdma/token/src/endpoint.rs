//! hipObject's packed record, in which the shim's two ends tell each other of their queue pairs.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::Range;

use crate::address::Port;
use crate::field::TokenError;

const RECORD_BYTES: usize = 44;
pub(crate) const RECORD_DIGITS: usize = 2 * RECORD_BYTES;

// Where each field is. Numbers are little-endian. The window that follows the GID is not used for pairing.
const KIND: usize = 0;
const QUEUE_PAIR: Range<usize> = 1..5;
const GID: Range<usize> = 5..21;
const PORT: usize = 41;
const LID: Range<usize> = 42..44;

const KIND_RC: u8 = 1;
const QUEUE_PAIR_MAX: u32 = (1 << 24) - 1;

/// One end of an RC connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub queue_pair: u32,
    pub gid: Ipv6Addr,
    /// The number of the port on its NIC.
    pub port: u8,
    pub lid: u16,
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self, TokenError> {
        let mut record = [0; RECORD_BYTES];
        hex::decode_to_slice(text, &mut record).map_err(|_| TokenError::Malformed)?;
        let queue_pair = u32::from_le_bytes(field(&record, QUEUE_PAIR));
        if record[KIND] != KIND_RC || queue_pair > QUEUE_PAIR_MAX {
            return Err(TokenError::Malformed);
        }
        Ok(Self {
            queue_pair,
            gid: Ipv6Addr::from(field::<16>(&record, GID)),
            port: record[PORT],
            lid: u16::from_le_bytes(field(&record, LID)),
        })
    }

    /// Where in the network this end is.
    pub fn address(&self) -> Port {
        Port {
            lid: self.lid,
            gid: Some(self.gid),
        }
    }
}

fn field<const BYTES: usize>(record: &[u8; RECORD_BYTES], place: Range<usize>) -> [u8; BYTES] {
    record[place]
        .try_into()
        .expect("a field's place is as long as its type")
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut record = [0; RECORD_BYTES];
        record[KIND] = KIND_RC;
        record[QUEUE_PAIR].copy_from_slice(&self.queue_pair.to_le_bytes());
        record[GID].copy_from_slice(&self.gid.octets());
        record[PORT] = self.port;
        record[LID].copy_from_slice(&self.lid.to_le_bytes());
        formatter.write_str(&hex::encode(record))
    }
}
