//! What a store holds. Anything beyond is refused with an error that names the limit.

pub const DEVICES_MAX: usize = 64;
pub const DEVICE_BYTES_MIN: u64 = 16 << 20;
pub const OBJECT_BYTES_MAX: u64 = 5 << 40;
/// For one upload: an object that is written whole, or one part.
pub const PART_BYTES_MAX: u64 = 5 << 30;
pub const PARTS_MAX: u16 = 10_000;
pub const KEY_BYTES_MAX: usize = 1024;
pub const ATTRIBUTE_BYTES_MAX: usize = 512 << 10;
/// The buckets that are caches. An eviction compares them all.
pub const CACHES_MAX: usize = 1024;
/// Objects, buckets, uploads and parts together, unless [`Options`](crate::Options) says otherwise.
pub const ENTRIES_MAX_DEFAULT: u64 = 100_000_000;
/// Data is checksummed in chunks of this size. I/O buffers must be a multiple of it.
pub const CHUNK_BYTES: usize = 64 << 10;
