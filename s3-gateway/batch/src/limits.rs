//! What one batch may hold. A batch beyond any of these is refused as a whole, before anything is done.

pub const KEYS_MAX: usize = 10_000;
pub const MEMORIES_MAX: usize = 64;
pub const PIECES_PER_KEY_MAX: usize = 1024;
pub const MANIFEST_BYTES_MAX: usize = 16 << 20;
/// A longer message in an outcome is cut.
pub const MESSAGE_BYTES_MAX: usize = 256;
/// No outcome is longer.
pub const OUTCOME_BYTES_MAX: usize = MESSAGE_BYTES_MAX + 64;
