//! The attributes of the entry that holds a bucket's settings.

use std::num::NonZeroU64;

use bytes::Buf;

// The bits of the flags.
const CACHE: u8 = 1;
const DOUBTS_CLOCK: u8 = 2;

/// How a bucket manages its space. A bucket without an entry for them has the default settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SettingsFields<'a> {
    /// The most that the bucket's objects and parts may have together.
    pub quota_bytes: Option<NonZeroU64>,
    /// Whether the store may evict the bucket's objects.
    pub is_cache: bool,
    /// Whether the caller has seen the clock jump, which its rules go by. The store does not act on it.
    pub doubts_clock: bool,
    /// The caller's rules for expiry. The store does not interpret them.
    pub rules: &'a [u8],
}

impl<'a> SettingsFields<'a> {
    pub(crate) fn encode(self) -> Vec<u8> {
        let quota_bytes = self.quota_bytes.map_or(0, NonZeroU64::get);
        let bit_if = |is_set, bit| if is_set { bit } else { 0 };
        let flags = bit_if(self.is_cache, CACHE) | bit_if(self.doubts_clock, DOUBTS_CLOCK);
        [&quota_bytes.to_le_bytes(), &[flags][..], self.rules].concat()
    }

    pub(crate) fn decode(mut attributes: &'a [u8]) -> Option<Self> {
        let quota_bytes = NonZeroU64::new(attributes.try_get_u64_le().ok()?);
        let flags = attributes.try_get_u8().ok()?;
        (flags & !(CACHE | DOUBTS_CLOCK) == 0).then_some(Self {
            quota_bytes,
            is_cache: flags & CACHE != 0,
            doubts_clock: flags & DOUBTS_CLOCK != 0,
            rules: attributes,
        })
    }
}
