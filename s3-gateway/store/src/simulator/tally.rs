//! Counts of what has happened in a simulation. A kind of event that never happens is not being tested.

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub power_cuts: u64,
    pub cuts_in_recovery: u64,
    /// Processes that ended abruptly while the power stayed on.
    pub kills: u64,
    pub clean_closes: u64,
    pub halts: u64,
    pub devices_added: u64,
    pub superblocks_rotted: u64,
    pub blocks_unmapped: u64,
    pub full_hosts: u64,
    pub stale_legs_refused: u64,
    /// Legs that had missed so little that a mount brought them level.
    pub stale_legs_levelled: u64,
    /// Requests that were refused as `Full`, with the ledger's consent.
    pub full_stores: u64,
    pub groups_full_by_count: u64,
    pub groups_full_by_bytes: u64,
    /// Lists of changes that were answered.
    pub lists: u64,
    pub renames_and_copies: u64,
    pub expiries: u64,
    pub evictions: u64,
    /// Objects that a mount found with extents that another object had too, and those with a map of their extents.
    pub shared_objects_loaded: u64,
    pub mapped_objects_loaded: u64,
    pub mounts_with_spills: u64,
    /// Power cuts that left one copy of the superblock with a feature, and the other without.
    pub cuts_in_format_moves: u64,
    /// Turns of the scheduler. Two runs of one seed that differ in anything are all but sure to differ in this.
    pub steps: u64,
}

impl Tally {
    /// The counts that even a short simulation must raise, by name.
    pub fn common_events(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("cuts in recovery", self.cuts_in_recovery),
            ("kills", self.kills),
            ("clean closes", self.clean_closes),
            ("halts", self.halts),
            ("devices added", self.devices_added),
            ("superblocks rotted", self.superblocks_rotted),
            ("blocks unmapped", self.blocks_unmapped),
            ("full hosts", self.full_hosts),
            ("stale legs refused", self.stale_legs_refused),
            ("full stores", self.full_stores),
            ("lists", self.lists),
            ("renames and copies", self.renames_and_copies),
            ("expiries", self.expiries),
            ("evictions", self.evictions),
            ("shared objects loaded", self.shared_objects_loaded),
            ("mapped objects loaded", self.mapped_objects_loaded),
            ("mounts with spills", self.mounts_with_spills),
            ("groups full by count", self.groups_full_by_count),
            ("groups full by bytes", self.groups_full_by_bytes),
        ]
    }
}
