//! Moving whole byte strings through a store's writers and readers.

use std::ops::Range;

use kantele_runtime::{BufferPool, Region};

use super::disk::Disk;
use crate::limits::CHUNK_BYTES;
use crate::{Content, Error, LocalStore, Reader, Store};

/// No eight bytes are the same in two places, or for two seeds.
pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let word = |index| {
        ((seed << 32) + index as u64 + 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .to_be_bytes()
    };
    let mut pattern = (0..bytes.div_ceil(8)).map(word).collect::<Vec<_>>().into_flattened();
    pattern.truncate(bytes);
    pattern
}

pub fn local(store: &Store<Disk>, buffers: usize, chunks_per_buffer: usize) -> LocalStore<Disk> {
    let buffer_bytes = chunks_per_buffer * CHUNK_BYTES;
    store
        .local(BufferPool::new(
            Region::heap(buffers * buffer_bytes).unwrap(),
            buffer_bytes,
        ))
        .unwrap()
}

pub async fn write(local: &LocalStore<Disk>, bytes: &[u8]) -> Result<Content, Error> {
    let mut writer = local.writer(bytes.len() as u64).await?;
    for slice in bytes.chunks(local.pool().buffer_bytes()) {
        let mut buffer = local.pool().acquire().await.unwrap();
        buffer[..slice.len()].copy_from_slice(slice);
        writer.write(buffer, slice.len()).await?;
    }
    writer.finish().await
}

pub async fn read(local: &LocalStore<Disk>, content: &Content, range: Range<u64>) -> Result<Vec<u8>, Error> {
    drain(local.reader(content.clone(), range)).await
}

pub async fn drain(mut reader: Reader<Disk>) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    while let Some(chunk) = reader.next().await? {
        bytes.extend_from_slice(&chunk);
        if super::scheduler::one_in(8) {
            reader.release_buffers();
        }
    }
    Ok(bytes)
}
