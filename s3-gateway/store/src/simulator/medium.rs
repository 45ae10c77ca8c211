//! What a simulated device holds, and what it may hold after a power cut. It is sparse, so it can be of any size.
//!
//! Invariants:
//! - Every block with unflushed writes is in `dirty`.
//! - A block's unflushed writes are in the order in which they completed.
//! - The two legs differ only on a medium of [`Kind::Mirror`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use super::scheduler::{one_in, one_of, tick};
use crate::format::BLOCK_BYTES;

/// The bytes of one version of a block.
type Page = Arc<[u8]>;

static ZEROS: LazyLock<Page> = LazyLock::new(|| vec![0; BLOCK_BYTES].into());

/// The two kinds of device that `docs/store-format.md` allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A sector whose write is interrupted may hold anything. A failed flush leaves its writes to the next one.
    Garbling,
    /// A sector whose write is interrupted is old or new, but each read may see either. A failed flush is never made
    /// up for.
    Mirror,
}

#[derive(Clone)]
struct UnflushedWrite {
    completed: u64,
    page: Page,
}

#[derive(Clone)]
struct Block {
    /// What is durable on each leg.
    legs: [Page; 2],
    unflushed: Vec<UnflushedWrite>,
}

impl Block {
    fn durable(page: Page) -> Self {
        Self {
            legs: [page.clone(), page],
            unflushed: Vec::new(),
        }
    }

    /// Every version that a power cut may leave on this leg.
    fn versions(&self, leg: usize) -> Vec<&[u8]> {
        let mut versions = vec![&self.legs[leg][..]];
        versions.extend(self.unflushed.iter().map(|write| &write.page[..]));
        versions
    }
}

/// A leg of a mirror that gets no writes for now.
#[derive(Clone)]
struct DroppedLeg {
    leg: usize,
    /// What it held when it dropped out.
    pages: BTreeMap<u64, Page>,
}

#[derive(Clone)]
pub struct Medium {
    kind: Kind,
    sector_bytes: usize,
    blocks: BTreeMap<u64, Block>,
    dirty: BTreeSet<u64>,
    dropped: Option<DroppedLeg>,
}

impl Medium {
    pub fn new(kind: Kind, sector_bytes: usize) -> Self {
        Self {
            kind,
            sector_bytes,
            blocks: BTreeMap::new(),
            dirty: BTreeSet::new(),
            dropped: None,
        }
    }

    pub fn wipe(&mut self) {
        *self = Self::new(self.kind, self.sector_bytes);
    }

    /// What a read of this leg sees. While one leg is out, every read goes to the other.
    pub fn read(&self, number: u64, leg: usize) -> &[u8] {
        let leg = match &self.dropped {
            Some(dropped) => 1 - dropped.leg,
            None => leg,
        };
        let Some(block) = self.blocks.get(&number) else {
            return &ZEROS;
        };
        match block.unflushed.last() {
            Some(latest) => &latest.page,
            None => &block.legs[leg],
        }
    }

    pub fn write(&mut self, number: u64, bytes: &[u8]) {
        assert_eq!(bytes.len(), BLOCK_BYTES);
        let page = if bytes == &ZEROS[..] {
            ZEROS.clone()
        } else {
            bytes.into()
        };
        let block = self.blocks.entry(number);
        let block = block.or_insert_with(|| Block::durable(ZEROS.clone()));
        block.unflushed.push(UnflushedWrite {
            completed: tick(),
            page,
        });
        self.dirty.insert(number);
    }

    /// Carries out a write that fails, or that the end of the process cuts short.
    pub fn write_partly(&mut self, number: u64, bytes: &[u8]) {
        let torn = self.tear(&[self.read(number, 0), bytes]);
        self.write(number, &torn);
        if self.kind == Kind::Mirror && one_in(2) {
            self.leave_to_chance(number);
        }
    }

    /// Makes durable the writes that had completed when the flush was submitted.
    pub fn flush(&mut self, submitted: u64) {
        self.dirty.retain(|number| {
            let block = self.blocks.get_mut(number).unwrap();
            let covered = block.unflushed.partition_point(|write| write.completed < submitted);
            if let Some(latest) = block.unflushed.drain(..covered).next_back() {
                block.legs = [latest.page.clone(), latest.page];
            }
            !block.unflushed.is_empty()
        });
    }

    pub fn fail_flush(&mut self) {
        if self.kind == Kind::Mirror {
            self.cut_power();
        }
    }

    pub fn cut_power(&mut self) {
        for number in std::mem::take(&mut self.dirty) {
            self.leave_to_chance(number);
        }
    }

    /// What an unmapped block reads as is up to the device: here zeros, or rubbish.
    pub fn unmap(&mut self, number: u64) {
        if self.blocks.contains_key(&number) {
            let filler = one_of(&[0, 0xde]);
            self.write(number, &[filler; BLOCK_BYTES]);
        }
    }

    /// Keeps further writes from this leg, unless one leg is out already.
    pub fn drop_leg(&mut self, leg: usize) {
        if self.dropped.is_some() {
            return;
        }
        let page_of = |&number: &u64| (number, Page::from(self.read(number, leg)));
        let pages = self.blocks.keys().map(page_of).collect();
        self.dropped = Some(DroppedLeg { leg, pages });
    }

    /// Puts a stale leg back in service, as a mirror without a superblock does at a restart. Returns the leg, if one
    /// had dropped out.
    pub fn take_back_leg(&mut self) -> Option<usize> {
        let DroppedLeg { leg, pages } = self.dropped.take()?;
        self.cut_power();
        for (number, block) in &mut self.blocks {
            block.legs[leg] = pages.get(number).unwrap_or(&ZEROS).clone();
        }
        Some(leg)
    }

    /// Copies the other leg onto this one.
    pub fn rebuild_leg(&mut self, leg: usize) {
        for block in self.blocks.values_mut() {
            block.legs[leg] = block.legs[1 - leg].clone();
        }
    }

    /// Changes a block behind the store's back, for good.
    pub fn alter(&mut self, number: u64, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.read(number, 0).to_vec();
        change(&mut bytes);
        self.blocks.insert(number, Block::durable(bytes.into()));
    }

    /// Decides what a block's unflushed writes leave behind.
    fn leave_to_chance(&mut self, number: u64) {
        let block = &self.blocks[&number];
        let mut outcome = Block::durable(self.tear(&block.versions(0)));
        if self.kind == Kind::Mirror {
            outcome.legs[1] = self.tear(&block.versions(1));
        }
        self.blocks.insert(number, outcome);
    }

    /// Returns one of the versions, or a mix of their sectors, or on a garbling medium also noise.
    fn tear(&self, versions: &[&[u8]]) -> Page {
        let garbles = self.kind == Kind::Garbling;
        let mut page = one_of(versions).to_vec();
        if garbles && one_in(3) {
            fastrand::fill(&mut page);
        } else if one_in(2) {
            for (index, sector) in page.chunks_mut(self.sector_bytes).enumerate() {
                if garbles && one_in(2) {
                    fastrand::fill(sector);
                } else {
                    let start = index * self.sector_bytes;
                    sector.copy_from_slice(&one_of(versions)[start..start + self.sector_bytes]);
                }
            }
        }
        page.into()
    }
}
