//! Moving whole byte strings through a store's writers and readers.

use std::ops::Range;

use kantele_runtime::{BufferPool, Region};

use super::disk::Disk;
use super::scheduler::one_in;
use crate::limits::CHUNK_BYTES;
use crate::{Content, Error, LocalStore, Reader, Store, Writer};

/// Bytes in which no word of eight is the same in two places, or for two seeds.
pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    /// Multiplying by an odd number scatters the words, and keeps them distinct.
    const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
    let word = |index: usize| {
        let unique = (seed << 32) + index as u64 + 1;
        unique.wrapping_mul(SCATTER).to_be_bytes()
    };
    let words: Vec<[u8; 8]> = (0..bytes.div_ceil(8)).map(word).collect();
    let mut pattern = words.into_flattened();
    pattern.truncate(bytes);
    pattern
}

pub fn pool(buffers: usize, chunks_per_buffer: usize) -> BufferPool {
    let buffer_bytes = chunks_per_buffer * CHUNK_BYTES;
    let region = Region::heap(buffers * buffer_bytes).unwrap();
    BufferPool::new(region, buffer_bytes)
}

/// A way to the store's data, with a pool of its own.
pub fn local(store: &Store<Disk>, buffers: usize, chunks_per_buffer: usize) -> LocalStore<Disk> {
    store.local(pool(buffers, chunks_per_buffer)).unwrap()
}

/// Uploads the bytes, and returns them as content that is not committed yet.
pub async fn write(local: &LocalStore<Disk>, bytes: &[u8]) -> Result<Content, Error> {
    let mut writer = local.writer(bytes.len() as u64).await?;
    append(local, &mut writer, bytes).await?;
    writer.finish().await
}

/// Gives a writer its next bytes: whole chunks, or all that remains.
pub async fn append(local: &LocalStore<Disk>, writer: &mut Writer<Disk>, bytes: &[u8]) -> Result<(), Error> {
    for slice in bytes.chunks(local.pool().buffer_bytes()) {
        let mut buffer = local.pool().acquire().await.unwrap();
        buffer[..slice.len()].copy_from_slice(slice);
        writer.write(buffer, slice.len()).await?;
    }
    Ok(())
}

pub async fn read(local: &LocalStore<Disk>, content: &Content, range: Range<u64>) -> Result<Vec<u8>, Error> {
    drain(local.reader(content.clone(), range)).await
}

/// Reads to the end, and now and then gives up what was read ahead, as for a slow client.
pub async fn drain(mut reader: Reader<Disk>) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    while let Some(chunk) = reader.next().await? {
        bytes.extend_from_slice(&chunk);
        if one_in(8) {
            reader.release_buffers();
        }
    }
    Ok(bytes)
}
