//! The two marks by which an owner holds a store on shared storage: its claim, and its heartbeat.

use std::fmt;

use bytes::{Buf, BufMut};

use super::{StoreId, checksum, narrow};

const MAGIC: &[u8; 8] = b"KOWNER\0\0";
const CHECKSUM_OFFSET: usize = 508;
const HOST_BYTES_MAX: usize = 255;

/// A process, as it is named to those that it keeps out of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub host: String,
    pub id: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}, process {}", self.host, self.id)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub store_id: StoreId,
    /// Random for each open.
    pub token: [u8; 16],
    /// Makes each heartbeat differ from the last.
    pub beats: u64,
    /// For how long the owner acts on one look at its claim. Zero once it has closed the store.
    pub lease_ms: u32,
    /// Where the owner holds the store's lock, or zeros. Whoever gets that lock there knows that the owner has ended.
    pub lock_scope: [u8; 24],
    pub owner: Process,
}

impl Mark {
    pub fn encode(&self) -> [u8; CHECKSUM_OFFSET + 4] {
        let mut sector = [0; CHECKSUM_OFFSET + 4];
        let mut fields = &mut sector[..];
        let host = &self.owner.host[..self.owner.host.floor_char_boundary(HOST_BYTES_MAX)];
        fields.put_slice(MAGIC);
        fields.put_slice(&self.store_id);
        fields.put_slice(&self.token);
        fields.put_u64_le(self.beats);
        fields.put_u32_le(self.lease_ms);
        fields.put_slice(&self.lock_scope);
        fields.put_u32_le(self.owner.id);
        fields.put_u8(narrow(host.len()));
        fields.put_slice(host.as_bytes());
        let sum = checksum(&sector[..CHECKSUM_OFFSET]);
        sector[CHECKSUM_OFFSET..].copy_from_slice(&sum.to_le_bytes());
        sector
    }

    pub fn decode(block: &[u8]) -> Option<Self> {
        let mut fields = block.strip_prefix(MAGIC)?;
        if checksum(&block[..CHECKSUM_OFFSET]) != (&block[CHECKSUM_OFFSET..]).get_u32_le() {
            return None;
        }
        let store_id = fields.get_u128_le().to_le_bytes();
        let token = fields.get_u128_le().to_le_bytes();
        let beats = fields.get_u64_le();
        let lease_ms = fields.get_u32_le();
        let mut lock_scope = [0; 24];
        fields.copy_to_slice(&mut lock_scope);
        let id = fields.get_u32_le();
        let host_bytes = usize::from(fields.get_u8());
        let host = String::from_utf8_lossy(&fields[..host_bytes]).into_owned();
        Some(Self {
            store_id,
            token,
            beats,
            lease_ms,
            lock_scope,
            owner: Process { host, id },
        })
    }
}
