//! A batch of the log, in RAM.

use crate::format::{BatchHeader, BlobFields, Record, StoreId, checksum, narrow};
use crate::slice::{Slice, Work};

/// A long payload is copied this much at a time.
const COPY_STEP_BYTES: usize = 64 << 10;

/// Records, behind room for their header. So the batch is written as it lies, without being put together first.
pub struct Batch {
    bytes: Vec<u8>,
}

impl Default for Batch {
    fn default() -> Self {
        // A small group's records fit without the vector growing.
        let mut bytes = Vec::with_capacity(1024);
        bytes.resize(BatchHeader::BYTES, 0);
        Self { bytes }
    }
}

impl Batch {
    /// A batch with records that are encoded already.
    pub(super) async fn with_payload(payload: &[u8], slice: &mut Slice) -> Self {
        let mut batch = Self::default();
        batch.bytes.reserve(payload.len());
        for step in payload.chunks(COPY_STEP_BYTES) {
            batch.bytes.extend_from_slice(step);
            slice.spend(Work::bytes(step.len())).await;
        }
        batch
    }

    /// The batch's records.
    pub(super) fn payload(&self) -> &[u8] {
        &self.bytes[BatchHeader::BYTES..]
    }

    /// The size of the batch's records.
    pub fn payload_bytes(&self) -> usize {
        self.bytes.len() - BatchHeader::BYTES
    }

    /// The blocks of the log that the batch takes.
    pub(super) fn blocks(&self) -> u32 {
        BatchHeader::blocks(self.payload_bytes())
    }

    pub fn push(&mut self, record: &Record<'_, impl BlobFields>) {
        record.encode(&mut self.bytes);
    }

    /// Takes back the records that have been pushed since the payload had this size.
    pub fn truncate(&mut self, payload_bytes: usize) {
        self.bytes.truncate(BatchHeader::BYTES + payload_bytes);
    }

    /// Fills in the header, and returns the bytes to write.
    pub(super) async fn finish(&mut self, store_id: StoreId, sequence: u64, epoch: u32) -> &[u8] {
        let (header_room, payload) = self.bytes.split_at_mut(BatchHeader::BYTES);
        let header = BatchHeader {
            store_id,
            sequence,
            epoch,
            payload_bytes: narrow(payload.len()),
            payload_checksum: checksum(payload),
        };
        header_room.copy_from_slice(&header.encode());
        Slice::default().spend(Work::bytes(payload.len())).await;
        &self.bytes
    }
}
