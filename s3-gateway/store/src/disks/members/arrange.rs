//! Checking that the devices which an operator has named are one whole store.

use kantele_runtime::Device;

use super::device::name;
use super::member::Member;
use crate::error::OpenError;
use crate::format::Superblock;

/// Whether two superblocks are of the same store, and agree on the devices that both know of.
fn belong_together(one: &Superblock, other: &Superblock) -> bool {
    let mut tags = one.tags.iter().zip(&other.tags);
    one.store_id == other.store_id && tags.all(|(own, theirs)| own == theirs)
}

/// Puts members in the order of their indexes, and checks that they are one whole store. The last may be a device
/// whose addition was interrupted: it has its superblock, but device 0 does not list it yet.
pub fn arrange<D: Device>(mut members: Vec<Member<D>>, given: &[D]) -> Result<Vec<Member<D>>, OpenError> {
    assert!(!members.is_empty());
    members.sort_by_key(|member| member.superblock.device_index);
    let first = &members[0];
    for member in &members[1..] {
        if !belong_together(&member.superblock, &first.superblock) {
            return Err(OpenError::Foreign {
                device: name(&member.device),
                other: name(&first.device),
            });
        }
    }

    let missing = |index| OpenError::Missing {
        index,
        given: given.iter().map(name).collect(),
    };
    for (index, member) in members.iter().enumerate() {
        if member.superblock.device_index < index {
            return Err(OpenError::Duplicate {
                device: name(&members[index - 1].device),
                other: name(&member.device),
            });
        }
        if member.superblock.device_index > index {
            return Err(missing(index));
        }
    }
    if members.len() < first.superblock.tags.len() {
        return Err(missing(members.len()));
    }
    Ok(members)
}
