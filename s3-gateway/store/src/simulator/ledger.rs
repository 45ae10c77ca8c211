//! When the store may call itself full, worked out from the clients' requests and not from the store's own accounts.
//!
//! Whatever a client stores has a [`Footprint`], from before its request until the oracle and the client have both let
//! go of it. A request may be refused as full only if all that had a footprint during that request does not fit.
//!
//! Invariants:
//! - A footprint is never smaller than what the store needs for the same thing.
//! - A footprint that has ended still counts for as long as an I/O from before its end is in flight.

use std::cell::RefCell;
use std::rc::Rc;

use super::scheduler::{self, tick};
use crate::format::extent_map::{EXTENTS_PER_BLOCK, LISTED_EXTENTS_MAX};
use crate::format::{BLOCK_BYTES, Directory};

/// Above this size, a blob has a table block for its checksums.
const INLINE_BYTES_MAX: usize = 1 << 20;
/// What the store keeps back from data, so that an upload's record fits too.
const RECORD_SLACK_BLOCKS: usize = 32;
/// More than an entry takes in a checkpoint, without its attributes and its blobs.
const ENTRY_BYTES: usize = 64;
/// What a blob takes in a checkpoint: so much, and at most an extent and a checksum for each of its blocks.
const BLOB_BYTES: usize = 17;
const BLOB_BYTES_PER_BLOCK: usize = 16;

#[derive(Debug, Default)]
struct Line {
    data_blocks: usize,
    index_bytes: usize,
    ended: Option<u64>,
}

/// The footprints of one world. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Ledger(Rc<RefCell<Vec<Line>>>);

/// The room that one entry or one blob may take in the store, until this is dropped.
#[derive(Debug)]
pub struct Footprint {
    ledger: Ledger,
    line: usize,
}

impl Drop for Footprint {
    fn drop(&mut self) {
        self.ledger.0.borrow_mut()[self.line].ended = Some(tick());
    }
}

/// The time from which footprints count against one request.
#[derive(Clone, Copy)]
pub struct Since(u64);

impl Since {
    /// For a request that begins now. An I/O pins its extents even if its own request is long gone.
    pub fn now() -> Self {
        Self(scheduler::oldest_io_time())
    }
}

/// The most blocks that a blob takes, with its checksums and with a map of its extents.
fn blob_blocks(bytes: usize) -> usize {
    let table_blocks = usize::from(bytes > INLINE_BYTES_MAX);
    let blocks = bytes.div_ceil(BLOCK_BYTES) + table_blocks;
    let map_blocks = if blocks > LISTED_EXTENTS_MAX {
        blocks.div_ceil(EXTENTS_PER_BLOCK)
    } else {
        0
    };
    blocks + map_blocks
}

impl Ledger {
    pub fn add_entry(&self, attribute_bytes: usize) -> Rc<Footprint> {
        self.add(0, ENTRY_BYTES + attribute_bytes)
    }

    pub fn add_blob(&self, bytes: usize) -> Rc<Footprint> {
        let blocks = blob_blocks(bytes);
        self.add(blocks, BLOB_BYTES + blocks * BLOB_BYTES_PER_BLOCK)
    }

    pub fn add_copy_of_blob(&self, bytes: usize) -> Rc<Footprint> {
        self.add(0, BLOB_BYTES + blob_blocks(bytes) * BLOB_BYTES_PER_BLOCK)
    }

    fn add(&self, data_blocks: usize, index_bytes: usize) -> Rc<Footprint> {
        let mut lines = self.0.borrow_mut();
        lines.push(Line {
            data_blocks,
            index_bytes,
            ended: None,
        });
        Rc::new(Footprint {
            ledger: self.clone(),
            line: lines.len() - 1,
        })
    }

    /// The most that the store can have needed since then: the data, two checkpoints, and the slack.
    pub fn bytes_needed(&self, Since(since): Since) -> u64 {
        let mut data_blocks = 0;
        let mut index_bytes = 0;
        for line in self.0.borrow().iter() {
            if line.ended.is_none_or(|ended| ended >= since) {
                data_blocks += line.data_blocks;
                index_bytes += line.index_bytes;
            }
        }
        let frame_blocks = index_bytes.div_ceil(BLOCK_BYTES);
        let checkpoint_blocks = frame_blocks + 2 * frame_blocks.div_ceil(Directory::FRAMES_MAX);
        let blocks = data_blocks + 2 * checkpoint_blocks + RECORD_SLACK_BLOCKS;
        (blocks * BLOCK_BYTES) as u64
    }
}
