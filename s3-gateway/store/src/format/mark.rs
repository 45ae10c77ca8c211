//! The two marks by which an owner holds a store on shared storage: its claim, and its heartbeat.

use std::fmt;

use bytes::{Buf, BufMut};

use super::codec::{SECTOR_BYTES, is_sector_intact, narrow, seal_sector, take_array};
use super::layout::StoreId;

const MAGIC: &[u8; 8] = b"KOWNER\0\0";
/// A longer name of a host is cut short, since one byte holds its length.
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

/// A claim or a heartbeat. Both have the same fields, and the block says which one a mark is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub store_id: StoreId,
    /// Tells owners apart: it is random for each open.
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
    pub fn encode(&self) -> [u8; SECTOR_BYTES] {
        let mut sector = [0; SECTOR_BYTES];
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
        seal_sector(&mut sector);
        sector
    }

    /// The mark that a block starts with, if it starts with an intact one.
    pub fn decode(block: &[u8]) -> Option<Self> {
        let mut fields = block.strip_prefix(MAGIC)?;
        if !is_sector_intact(block) {
            return None;
        }
        let store_id = take_array(&mut fields);
        let token = take_array(&mut fields);
        let beats = fields.get_u64_le();
        let lease_ms = fields.get_u32_le();
        let lock_scope = take_array(&mut fields);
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
