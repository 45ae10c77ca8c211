//! What a store uses beyond format 1.

bitflags::bitflags! {
    /// A store without features is of format 1, and one with any is of format 2. A feature is set in device 0's
    /// superblock before the first byte that needs it is written, and is never cleared.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u32 {
        /// Part of the log may lie outside its ring.
        const SPILLS = 1;
        /// Records may move a content to another key, or share it between keys.
        const LINKS = 2;
        /// Buckets may have an entry with their settings.
        const BUCKET_SETTINGS = 4;
        /// A blob's extents may be listed in blocks of their own.
        const EXTENT_MAPS = 8;
        /// Attributes may name the checksum algorithms from SHA-512 on. The store does not interpret attributes, so
        /// its user asks for this feature.
        const MORE_CHECKSUMS = 16;
    }
}

impl Features {
    /// The lowest version of the format that has these features.
    pub fn version(self) -> u32 {
        if self.is_empty() { 1 } else { 2 }
    }

    /// The features' names, as the docs have them.
    pub fn names(self) -> Vec<String> {
        self.iter_names().map(|(name, _)| name.to_lowercase()).collect()
    }
}
