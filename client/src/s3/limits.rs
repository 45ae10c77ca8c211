//! The sizes and counts that bound a transfer.

/// The most that one request moves. Every dialect's window holds this much.
pub const PART_BYTES_MAX: usize = 2 << 30;
/// S3's least size for a part of an upload that is not its last.
pub const UPLOAD_PART_BYTES_MIN: u64 = 5 << 20;
/// S3's most parts for one upload.
pub const UPLOAD_PARTS_MAX: u64 = 10_000;
/// The most requests that one call has running at once. Each takes one of the client's threads.
pub const IN_FLIGHT_MAX: usize = 256;

const S3_OBJECT_BYTES_MAX: u64 = 5 << 40;

const _: () = assert!(UPLOAD_PART_BYTES_MIN <= PART_BYTES_MAX as u64);
const _: () = assert!(S3_OBJECT_BYTES_MAX / UPLOAD_PARTS_MAX <= PART_BYTES_MAX as u64);
const _: () = assert!(usize::BITS == u64::BITS);

/// Converts a size or an offset. That loses nothing, since the client builds only for 64-bit machines.
#[expect(clippy::cast_possible_truncation)]
pub fn to_usize(number: u64) -> usize {
    number as usize
}
