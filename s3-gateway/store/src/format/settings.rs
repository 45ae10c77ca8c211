//! The attributes of the entry that holds a bucket's settings.

use std::num::NonZeroU64;

use bytes::Buf;

const ORDINARY: u8 = 0;
const CACHE: u8 = 1;

/// How a bucket manages its space. A bucket without an entry for them has the default settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SettingsFields<'a> {
    /// The most that the bucket's objects and parts may have together.
    pub quota_bytes: Option<NonZeroU64>,
    /// Whether the store may evict the bucket's objects.
    pub is_cache: bool,
    /// The caller's rules for expiry. The store does not interpret them.
    pub rules: &'a [u8],
}

impl<'a> SettingsFields<'a> {
    pub(crate) fn encode(self) -> Vec<u8> {
        let quota_bytes = self.quota_bytes.map_or(0, NonZeroU64::get);
        let class = if self.is_cache { CACHE } else { ORDINARY };
        [&quota_bytes.to_le_bytes(), &[class][..], self.rules].concat()
    }

    pub(crate) fn decode(mut attributes: &'a [u8]) -> Option<Self> {
        let quota_bytes = NonZeroU64::new(attributes.try_get_u64_le().ok()?);
        let is_cache = match attributes.try_get_u8().ok()? {
            ORDINARY => false,
            CACHE => true,
            _ => return None,
        };
        Some(Self {
            quota_bytes,
            is_cache,
            rules: attributes,
        })
    }
}
