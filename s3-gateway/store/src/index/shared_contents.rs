//! Finding the contents again that several entries of a checkpoint have.
//!
//! Each of those entries has all of the content in its own records, so that a salvage can lose any one of them.

use std::collections::BTreeMap;

use crate::format::{Address, Malformed};
use crate::slice::{Slice, Work};
use crate::space::Content;

/// The shared contents that have been loaded, by their first block.
#[derive(Default)]
pub struct SharedContents(BTreeMap<Address, Content>);

impl SharedContents {
    /// The content that an earlier entry has in the same blocks, or else this one.
    pub async fn unify(&mut self, content: Content, slice: &mut Slice) -> Result<Content, Malformed> {
        let Some(first) = content.recorded_extents().next() else {
            return Ok(content);
        };
        content.mark_shared();
        let known = self.0.entry(first.start).or_insert_with(|| content.clone()).clone();
        slice.spend(Work::LOOKUP).await;
        if known.identity() == content.identity() {
            return Ok(known);
        }
        let disagreement = Malformed("two entries disagree about the content that they share");
        if known.is_joined() != content.is_joined() || known.part_count() != content.part_count() {
            return Err(disagreement);
        }
        for (own, other) in known.pieces().zip(content.pieces()) {
            if !own.lies_like(other) {
                return Err(disagreement);
            }
            slice.spend(Work::LOOKUP).await;
        }
        Ok(known)
    }

    /// Lets go of all contents.
    pub async fn clear(&mut self, slice: &mut Slice) {
        while self.0.pop_first().is_some() {
            slice.spend(Work::APPEND).await;
        }
    }
}
