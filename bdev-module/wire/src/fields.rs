//! Reading and writing the fields of a structure, at offsets that the format fixes.

/// Copies the field of `N` bytes at `offset` out of a structure.
#[inline]
pub fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    *structure[offset..]
        .first_chunk()
        .expect("fields lie inside their structure")
}

/// Copies `value` into the field at `offset` of a structure.
#[inline]
pub fn put(structure: &mut [u8], offset: usize, value: &[u8]) {
    structure[offset..offset + value.len()].copy_from_slice(value);
}
