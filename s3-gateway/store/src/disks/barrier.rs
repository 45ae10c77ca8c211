//! The names of the store's flushes.

/// Every flush that the store makes. `docs/store-format.md` says what a crash would break without each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Before a mount's first write.
    BeforeMount,
    /// After a mount has copied the log's last batch.
    TailCopy,
    /// After a mount has rewritten the log's last batch.
    Tail,
    /// Before a batch, on the devices that have its data.
    Data,
    /// After a batch, before its commits are published and answered.
    Log,
    /// Together with `Log`, on the devices that have the data of waiting changes. It takes the place of their `Data`.
    NextData,
    /// Before the superblock names a checkpoint.
    Checkpoint,
    /// Before the superblock names a spill.
    Spill,
    /// Between the two copies of a superblock.
    FirstSuperblock,
    /// Before anything relies on a new superblock.
    SecondSuperblock,
    /// Asks whether a device works. Nothing rests on it.
    Probe,
}

#[cfg(test)]
impl Barrier {
    /// Every flush that something rests on.
    pub const ALL: [Self; 10] = [
        Self::BeforeMount,
        Self::TailCopy,
        Self::Tail,
        Self::Data,
        Self::Log,
        Self::NextData,
        Self::Checkpoint,
        Self::Spill,
        Self::FirstSuperblock,
        Self::SecondSuperblock,
    ];
}
