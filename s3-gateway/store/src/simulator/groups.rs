//! Watching the log for groups of commits that have reached a limit. It sees only what is written to the disk.

use crate::commit::GROUP_COMMITS_MAX;
use crate::format::{BLOCK_BYTES, BatchHeader, Record};

pub struct GroupWatch {
    /// A group takes no further commit once its records exceed this: half of the largest batch.
    group_bytes_limit: usize,
    pub full_by_count: u64,
    pub full_by_bytes: u64,
}

impl GroupWatch {
    pub fn new(log_blocks: u32) -> Self {
        Self {
            group_bytes_limit: group_bytes_limit(log_blocks),
            full_by_count: 0,
            full_by_bytes: 0,
        }
    }

    /// Counts the write if it is the batch of a full group. A batch that takes several writes is passed over.
    pub fn note_write(&mut self, bytes: &[u8]) {
        let Some(header) = BatchHeader::decode(bytes) else {
            return;
        };
        let Some(records) = bytes[BatchHeader::BYTES..].get(..header.payload_bytes as usize) else {
            return;
        };
        assert!(
            records.len() <= 2 * self.group_bytes_limit + 1,
            "a mount would not accept a batch of this size"
        );
        if records.len() > self.group_bytes_limit {
            self.full_by_bytes += 1;
        }
        // Only a burst comes near this number, and each commit of a burst is one record.
        if count_records(records) >= GROUP_COMMITS_MAX {
            self.full_by_count += 1;
        }
    }
}

/// The most bytes of records in one commit, and the size at which a group stops growing.
pub fn group_bytes_limit(log_blocks: u32) -> usize {
    let batch_bytes_max = log_blocks as usize / 4 * BLOCK_BYTES;
    (batch_bytes_max - BatchHeader::BYTES) / 2
}

fn count_records(mut records: &[u8]) -> usize {
    let mut count = 0;
    while let Some(size) = Record::size(records) {
        records = &records[size..];
        count += 1;
    }
    count
}
