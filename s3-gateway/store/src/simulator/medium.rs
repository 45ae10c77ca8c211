//! What a simulated device holds, and what it may hold after a power cut. It is sparse, so it can be of any size.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use super::scheduler::{one_in, tick};
use crate::format::BLOCK_BYTES;

type Page = Arc<[u8]>;

static ZEROS: LazyLock<Page> = LazyLock::new(|| vec![0; BLOCK_BYTES].into());

/// The two kinds of device that `docs/store-format.md` allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A sector whose write is interrupted may hold anything. A failed flush leaves its writes to the next one.
    Garbling,
    /// Such a sector is old or new, but each read may see either. A failed flush is never made up for.
    Mirror,
}

#[derive(Clone)]
struct Block {
    legs: [Page; 2],
    /// With the time at which each write completed.
    unflushed: Vec<(u64, Page)>,
}

#[derive(Clone)]
pub struct Medium {
    kind: Kind,
    sector_bytes: usize,
    blocks: BTreeMap<u64, Block>,
    dirty: BTreeSet<u64>,
    /// A leg that gets no writes for now, and what it holds.
    dropped: Option<(usize, BTreeMap<u64, Page>)>,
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

    pub fn read(&self, block: u64, leg: usize) -> &[u8] {
        let leg = self.dropped.as_ref().map_or(leg, |(dropped, _)| 1 - dropped);
        self.blocks.get(&block).map_or(&ZEROS, |block| {
            block.unflushed.last().map_or(&block.legs[leg], |last| &last.1)
        })
    }

    pub fn write(&mut self, number: u64, bytes: &[u8]) {
        let page = if bytes == &ZEROS[..] {
            ZEROS.clone()
        } else {
            bytes.into()
        };
        let blank = || Block {
            legs: [ZEROS.clone(), ZEROS.clone()],
            unflushed: Vec::new(),
        };
        self.blocks
            .entry(number)
            .or_insert_with(blank)
            .unflushed
            .push((tick(), page));
        self.dirty.insert(number);
    }

    /// A write that failed, or that the end of the process cut short.
    pub fn write_partly(&mut self, number: u64, bytes: &[u8]) {
        let torn = self.tear(&[self.read(number, 0), bytes]);
        self.write(number, &torn);
        if self.kind == Kind::Mirror && one_in(2) {
            self.leave_to_chance(number);
        }
    }

    pub fn flush(&mut self, submitted: u64) {
        self.dirty.retain(|number| {
            let block = self.blocks.get_mut(number).unwrap();
            let covered = block.unflushed.partition_point(|(completed, _)| *completed < submitted);
            if let Some((_, page)) = block.unflushed.drain(..covered).next_back() {
                block.legs = [page.clone(), page];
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
        std::mem::take(&mut self.dirty)
            .into_iter()
            .for_each(|number| self.leave_to_chance(number));
    }

    /// What an unmapped block reads as is up to the device.
    pub fn unmap(&mut self, number: u64) {
        if self.blocks.contains_key(&number) {
            self.write(number, &[if one_in(2) { 0 } else { 0xde }; BLOCK_BYTES]);
        }
    }

    pub fn drop_leg(&mut self, leg: usize) {
        let contents = self
            .blocks
            .keys()
            .map(|&number| (number, self.read(number, leg).into()))
            .collect();
        self.dropped.get_or_insert((leg, contents));
    }

    /// As a mirror without a superblock does at a restart. Returns the leg, if one had dropped out.
    pub fn take_back_leg(&mut self) -> Option<usize> {
        let (leg, contents) = self.dropped.take()?;
        self.cut_power();
        for (number, block) in &mut self.blocks {
            block.legs[leg] = contents.get(number).unwrap_or(&ZEROS).clone();
        }
        Some(leg)
    }

    pub fn rebuild_leg(&mut self, leg: usize) {
        self.blocks
            .values_mut()
            .for_each(|block| block.legs[leg] = block.legs[1 - leg].clone());
    }

    /// Changes a block behind the store's back, for good.
    pub fn alter(&mut self, number: u64, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.read(number, 0).to_vec();
        change(&mut bytes);
        let page = Page::from(bytes);
        self.blocks.insert(
            number,
            Block {
                legs: [page.clone(), page],
                unflushed: Vec::new(),
            },
        );
    }

    fn leave_to_chance(&mut self, number: u64) {
        let block = &self.blocks[&number];
        let outcome = |leg: &Page| {
            let versions = std::iter::once(leg).chain(block.unflushed.iter().map(|(_, page)| page));
            self.tear(&versions.map(|page| &page[..]).collect::<Vec<_>>())
        };
        let first = outcome(&block.legs[0]);
        let second = if self.kind == Kind::Mirror {
            outcome(&block.legs[1])
        } else {
            first.clone()
        };
        self.blocks.insert(
            number,
            Block {
                legs: [first, second],
                unflushed: Vec::new(),
            },
        );
    }

    fn tear(&self, versions: &[&[u8]]) -> Page {
        let any = || versions[fastrand::usize(..versions.len())];
        let mut page = any().to_vec();
        if self.kind == Kind::Garbling && one_in(3) {
            fastrand::fill(&mut page);
        } else if one_in(2) {
            for (index, sector) in page.chunks_mut(self.sector_bytes).enumerate() {
                if self.kind == Kind::Garbling && one_in(2) {
                    fastrand::fill(sector);
                } else {
                    sector.copy_from_slice(&any()[index * self.sector_bytes..][..self.sector_bytes]);
                }
            }
        }
        page.into()
    }
}
