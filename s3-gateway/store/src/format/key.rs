//! The keys of the index's entries. Numbers in keys are big-endian, so that they sort.
//!
//! | Entry    | Key                                       |
//! |----------|-------------------------------------------|
//! | Bucket   | `b`, name                                 |
//! | Object   | `o`, bucket id, S3 key                    |
//! | Part     | `p`, bucket id, upload id, part number    |
//! | Settings | `s`, bucket id                            |
//! | Upload   | `u`, bucket id, S3 key, a zero, upload id |

use bytes::Buf;

use super::settings::SettingsFields;

pub const BUCKET: u8 = b'b';
pub const OBJECT: u8 = b'o';
pub const PART: u8 = b'p';
pub const SETTINGS: u8 = b's';
pub const UPLOAD: u8 = b'u';

/// Every key starts with one of these kinds.
pub const KIND_BYTES: usize = 1;
/// The size of a bucket's or an upload's id.
pub const ID_BYTES: usize = 8;
/// What the keys within a bucket start with: the kind, and the bucket's id.
pub const SCOPE_BYTES: usize = KIND_BYTES + ID_BYTES;
/// What an upload's key ends with: a zero, and the upload's id.
pub const UPLOAD_SUFFIX_BYTES: usize = 1 + ID_BYTES;
const PART_KEY_BYTES: usize = SCOPE_BYTES + ID_BYTES + size_of::<u16>();

/// What the keys of this kind within a bucket start with.
pub fn scope(kind: u8, bucket_id: u64) -> [u8; SCOPE_BYTES] {
    let mut scope = [kind; SCOPE_BYTES];
    scope[KIND_BYTES..].copy_from_slice(&bucket_id.to_be_bytes());
    scope
}

/// The id of the bucket that a key lies within. The key is not that of a bucket's own entry.
pub fn bucket_id(key: &[u8]) -> u64 {
    (&key[KIND_BYTES..]).get_u64()
}

/// Whether an entry has all the fields of its kind. Whatever takes a key apart relies on this, so it is checked for
/// every entry that comes from a disk.
pub(super) fn is_well_formed(key: &[u8], attributes: &[u8]) -> bool {
    match key.first() {
        // A bucket's attributes start with its id.
        Some(&BUCKET) => is_text_between(key, KIND_BYTES, 0) && attributes.len() >= ID_BYTES,
        Some(&OBJECT) => is_text_between(key, SCOPE_BYTES, 0),
        Some(&UPLOAD) => is_text_between(key, SCOPE_BYTES, UPLOAD_SUFFIX_BYTES),
        Some(&PART) => key.len() == PART_KEY_BYTES,
        Some(&SETTINGS) => key.len() == SCOPE_BYTES && SettingsFields::decode(attributes).is_some(),
        _ => false,
    }
}

/// Whether a key has room for a prefix and a suffix of these sizes, with UTF-8 between them.
fn is_text_between(key: &[u8], prefix_bytes: usize, suffix_bytes: usize) -> bool {
    let text_end = key.len().saturating_sub(suffix_bytes);
    match key.get(prefix_bytes..text_end) {
        // Most keys are ASCII, which is quicker to tell.
        Some(text) => text.is_ascii() || str::from_utf8(text).is_ok(),
        None => false,
    }
}
