//! Writing one upload to free extents. Nothing refers to them until a commit does, so giving up only frees them.

use std::collections::VecDeque;
use std::rc::Rc;

use kantele_runtime::{Buffer, Device};
use smallvec::SmallVec;

use super::io::{Disks, Io};
use crate::format::blob::CHUNKS_PER_TABLE;
use crate::format::{BLOCK_BYTES, Extent, checksum};
use crate::limits::CHUNK_BYTES;
use crate::space::{Allocation, Blob};
use crate::{Content, Error};

const WRITES_IN_FLIGHT_MAX: usize = 8;

pub struct Writer<D: Device> {
    disks: Rc<Disks<D>>,
    /// Shared with the writes in flight, so that the extents are not reused under them.
    allocation: Rc<Allocation>,
    bytes: u64,
    written: u64,
    checksums: Vec<u32>,
    in_flight: VecDeque<Io<Rc<Allocation>>>,
}

impl<D: Device> Writer<D> {
    pub(crate) fn new(disks: Rc<Disks<D>>, allocation: Allocation, bytes: u64) -> Self {
        Self {
            disks,
            allocation: Rc::new(allocation),
            bytes,
            written: 0,
            checksums: Vec::new(),
            in_flight: VecDeque::new(),
        }
    }

    pub fn remaining(&self) -> u64 {
        self.bytes - self.written
    }

    /// The CRC32C of each chunk so far.
    pub fn checksums(&self) -> &[u32] {
        &self.checksums
    }

    /// Appends the start of a buffer: whole chunks, or all that remains. The buffer goes back to its pool when the
    /// device is done with it. After an error, the writer is only good for dropping.
    pub async fn write(&mut self, mut buffer: Buffer, bytes: usize) -> Result<(), Error> {
        assert!(
            bytes as u64 == self.remaining()
                || (bytes.is_multiple_of(CHUNK_BYTES) && (bytes as u64) < self.remaining())
        );
        if self.in_flight.len() == WRITES_IN_FLIGHT_MAX {
            self.finish_oldest().await?;
        }
        self.disks.lease.confirm().await?;
        self.checksums.extend(buffer[..bytes].chunks(CHUNK_BYTES).map(checksum));
        // What the buffer held before may be someone else's.
        buffer[bytes..bytes.next_multiple_of(BLOCK_BYTES)].fill(0);
        let blocks = Blob::data_blocks(self.written)..Blob::data_blocks(self.written + bytes as u64);
        let extents: SmallVec<[Extent; 2]> = self.allocation.map(blocks).collect();
        self.in_flight
            .push_back(self.disks.start_write(buffer, &extents, self.allocation.clone())?);
        self.written += bytes as u64;
        Ok(())
    }

    async fn finish_oldest(&mut self) -> Result<(), Error> {
        // A failed write stays in the queue, so that `finish` cannot overlook it.
        self.in_flight[0]
            .done(&self.disks)
            .await
            .inspect_err(|error| self.allocation.space().health.note_failure(error))?;
        self.in_flight.pop_front();
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Content, Error> {
        assert_eq!(self.remaining(), 0);
        let checksums = if Blob::table_blocks(self.bytes) == 0 {
            self.checksums[..].into()
        } else {
            self.write_tables().await?
        };
        while !self.in_flight.is_empty() {
            self.finish_oldest().await?;
        }
        let allocation = Rc::into_inner(self.allocation).expect("finished writes hold no pin");
        Ok(Blob {
            bytes: self.bytes,
            allocation,
            checksums,
        }
        .into())
    }

    async fn write_tables(&self) -> Result<SmallVec<[u32; 4]>, Error> {
        let mut checksums = SmallVec::new();
        for (block, entries) in (Blob::data_blocks(self.bytes)..).zip(self.checksums.chunks(CHUNKS_PER_TABLE)) {
            let mut table: Vec<u8> = entries.iter().flat_map(|entry| entry.to_le_bytes()).collect();
            table.resize(BLOCK_BYTES, 0);
            checksums.push(checksum(&table));
            let written = self
                .disks
                .write(self.allocation.address(block), &table, self.allocation.clone())
                .await;
            written.inspect_err(|error| self.allocation.space().health.note_failure(error))?;
        }
        Ok(checksums)
    }
}
