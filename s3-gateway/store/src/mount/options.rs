//! How a store is to be opened.

use std::sync::Arc;

use crate::format::StoreId;
use crate::health::lease::Lease;
use crate::limits::ENTRIES_MAX_DEFAULT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Opens the store that the devices hold, and refuses a blank device.
    Existing,
    /// Formats the devices that are blank: as a new store, or as additions to the store on the others.
    CreateIfBlank,
    /// Writes nothing, and passes over damaged metadata. Objects may be missing or of an older version, and some may
    /// fail to read; none reads wrong.
    Salvage,
}

pub struct Options {
    pub mode: Mode,
    /// Random bytes, which become the id of a new store.
    pub random: [u8; 16],
    /// The limit on objects, buckets, uploads and parts together.
    pub entries_max: u64,
    /// The limit on the RAM that the index takes. A larger store still opens, and takes every change that does not
    /// make its index grow.
    pub index_memory_bytes_max: u64,
    /// Whether a device may be formatted although it is a mirror that would take a stale leg back.
    pub allows_forgetful_mirror: bool,
    /// Whether a store that can be read but not written opens halted, as a store on a full host always does.
    pub may_open_halted: bool,
    /// The store that a tenure holds. No other store is opened then.
    pub(crate) owned: Option<StoreId>,
    /// The lease within which the store is used.
    pub(crate) lease: Arc<Lease>,
    /// The size of a new store's log, where it is not to follow from the device's size.
    pub(crate) log_blocks: Option<u32>,
}

impl Options {
    pub fn new(mode: Mode, random: [u8; 16]) -> Self {
        Self {
            mode,
            random,
            entries_max: ENTRIES_MAX_DEFAULT,
            index_memory_bytes_max: u64::MAX,
            allows_forgetful_mirror: false,
            may_open_halted: false,
            owned: None,
            lease: Arc::new(Lease::unlimited()),
            log_blocks: None,
        }
    }
}
