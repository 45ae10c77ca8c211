//! What a mount does with the records that it reads, and about the damage that it meets on the way.

use std::collections::BTreeSet;

use kantele_runtime::Device;

use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::{Address, Malformed, Record};
use crate::slice::{Slice, Work};

/// A salvage lists this many damaged places, and passes over further ones in silence.
const LOSSES_LISTED_MAX: usize = 100;
/// The sink gets ready for so many records of the log at a time.
const RECORDS_AHEAD: usize = 32;
/// Looking ahead decodes no more than this, so that it takes little time also where records are large.
const BYTES_AHEAD_MAX: usize = 64 << 10;

/// Takes the records of a checkpoint and then those of the log, in their order.
pub trait RecordSink {
    /// Takes the next record, and counts its work in `slice`.
    async fn take(&mut self, record: Record<'_>, slice: &mut Slice) -> Result<(), Malformed>;

    /// Gets ready for the records with these keys, which come next and are in no order. Returns the work of that.
    fn prepare_for(&self, _keys: &[&[u8]]) -> Work {
        Work::VISIT
    }

    /// Takes note that records are missing between the last one and the next.
    fn note_gap(&mut self);

    /// Takes note that the next records are from this part of the log.
    fn note_part(&mut self, _name: std::fmt::Arguments<'_>) {}
}

/// The sink of a skim, which decodes no records.
pub struct Discard;

impl RecordSink for Discard {
    async fn take(&mut self, _: Record<'_>, _: &mut Slice) -> Result<(), Malformed> {
        Ok(())
    }

    fn note_gap(&mut self) {}
}

/// What to do about damage.
pub enum Policy {
    /// Refuse to open the store.
    Strict,
    /// Pass over damage and reads that fail, and list them.
    Salvage { losses: Vec<String> },
    /// Pass over damage, and remember only which devices it was on.
    Skim { damaged_devices: BTreeSet<usize> },
}

impl Policy {
    /// What a salvage has passed over so far. Other policies keep no such list.
    pub fn losses(&mut self) -> Option<&mut Vec<String>> {
        match self {
            Self::Salvage { losses } => Some(losses),
            Self::Strict | Self::Skim { .. } => None,
        }
    }
}

/// One reading of a store's checkpoint and log.
pub struct Recovery<S = Discard> {
    pub sink: S,
    pub policy: Policy,
    /// One slice spans all the steps of the reading, so that many short steps yield as a long one does.
    pub(super) slice: Slice,
    /// Set once the checkpoint has been read. Its keys are in order, and need no search.
    pub(super) is_in_log: bool,
}

impl Recovery {
    /// A skim builds no index. It only finds out how far the log goes, and where checksums fail.
    pub fn skimming() -> Self {
        let damaged_devices = BTreeSet::new();
        Self::new(Discard, Policy::Skim { damaged_devices })
    }

    /// Whether this skim has found damage on a device.
    pub fn has_passed_damage_on(&self, device: usize) -> bool {
        match &self.policy {
            Policy::Skim { damaged_devices } => damaged_devices.contains(&device),
            Policy::Strict | Policy::Salvage { .. } => false,
        }
    }
}

impl<S: RecordSink> Recovery<S> {
    fn new(sink: S, policy: Policy) -> Self {
        Self {
            sink,
            policy,
            slice: Slice::default(),
            is_in_log: false,
        }
    }

    /// A reading that fails at the first damage.
    pub fn strict(sink: S) -> Self {
        Self::new(sink, Policy::Strict)
    }

    /// A reading that passes over damage, and lists it.
    pub fn salvaging(sink: S) -> Self {
        Self::new(sink, Policy::Salvage { losses: Vec::new() })
    }

    /// Tells a skim that the device of this address has damage.
    pub(super) fn note_damage_at(&mut self, address: Address) {
        if let Policy::Skim { damaged_devices } = &mut self.policy {
            damaged_devices.insert(address.device());
        }
    }

    /// Passes over an error if the policy allows that, and else returns the error.
    pub fn tolerate(&mut self, error: OpenError) -> Result<(), OpenError> {
        match &mut self.policy {
            Policy::Salvage { losses } => {
                if losses.len() < LOSSES_LISTED_MAX {
                    losses.push(describe_loss(&error));
                }
                Ok(())
            }
            Policy::Skim { .. } if matches!(error, OpenError::Damaged { .. }) => Ok(()),
            Policy::Skim { .. } | Policy::Strict => Err(error),
        }
    }

    /// Reports damage to a part of the metadata, such as the log. Fails unless the policy is to pass over it.
    pub fn report_damage<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        address: Address,
        cause: &'static str,
    ) -> Result<(), OpenError> {
        self.note_damage_at(address);
        self.tolerate(OpenError::Damaged {
            part,
            device: disks.name(address.device()),
            offset: address.byte_offset(),
            cause,
        })
    }

    /// Decodes whole records that have passed their checksum, and gives them to the sink. `part` and `address` say
    /// where they were read.
    pub(super) async fn apply<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        address: Address,
        mut records: &[u8],
    ) -> Result<(), OpenError> {
        if matches!(self.policy, Policy::Skim { .. }) {
            return Ok(());
        }
        let mut taken = 0;
        while !records.is_empty() {
            if self.is_in_log && taken % RECORDS_AHEAD == 0 {
                let work = self.sink.prepare_for(&keys_ahead(records));
                self.slice.spend(work).await;
            }
            taken += 1;
            let bytes_before = records.len();
            let record = match Record::decode(&mut records) {
                Ok(record) => record,
                // The record's length may be what is wrong, so nobody knows where the next record starts.
                Err(Malformed(cause)) => return self.report_damage(disks, part, address, cause),
            };
            self.slice.spend(Work::bytes(bytes_before - records.len())).await;
            if let Err(Malformed(cause)) = self.sink.take(record, &mut self.slice).await {
                self.report_damage(disks, part, address, cause)?;
            }
        }
        Ok(())
    }
}

/// The keys that the next few records set or remove. It stops at a record that does not decode.
fn keys_ahead(records: &[u8]) -> Vec<&[u8]> {
    let mut records = &records[..records.len().min(BYTES_AHEAD_MAX)];
    let ahead = std::iter::from_fn(|| Record::decode(&mut records).ok()).take(RECORDS_AHEAD);
    let key_of = |record| match record {
        Record::Put(head, _) => Some(head.key()),
        Record::Remove(key) => Some(key),
        _ => None,
    };
    ahead.filter_map(key_of).collect()
}

/// An error as a salvage lists it: without the advice to try a salvage.
fn describe_loss(error: &OpenError) -> String {
    match error {
        OpenError::Damaged {
            part,
            device,
            offset,
            cause,
        } => format!("{part}, byte {offset} of bdev {device:?}: {cause}"),
        other => other.to_string(),
    }
}
