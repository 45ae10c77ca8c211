//! Copying between an object and a pipe, whose size nobody knows. One part is in the pipe while the other is on its way.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::Context;
use kantele_client::s3::{self, Client, Get, Memory, StreamedUpload};

use crate::interruption::CANCELLATION;
use crate::job::Report;
use crate::place::Object;

/// S3's least size for a part that is not the last.
const PART_BYTES_MIN: usize = 5 << 20;
const PART_BYTES_MAX: usize = 2 << 30;
/// An upload may have 10,000 parts. So they double in size after this many, which leaves room for 5 TiB.
const PARTS_PER_SIZE: usize = 900;
const PARTS_AT_ONCE: usize = 2;
/// How soon a copy that waits for its pipe notices a signal.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Memory, and how much of it holds data.
struct Part {
    memory: Memory,
    bytes: usize,
}

impl Part {
    fn is_full(&self) -> bool {
        self.bytes == self.memory.len()
    }
}

/// A thread that reads the input, into each memory that it is given, until one stays short.
struct Reader {
    empty: Sender<Memory>,
    filled: Receiver<io::Result<Part>>,
}

impl Reader {
    fn start(mut input: Box<dyn Read + Send>) -> Self {
        let (empty, memories) = mpsc::channel();
        let (parts, filled) = mpsc::channel();
        // Nobody waits for this thread, since its read may never return.
        std::thread::spawn(move || {
            for memory in memories {
                let part = fill(memory, &mut input);
                let goes_on = part.as_ref().is_ok_and(Part::is_full);
                if parts.send(part).is_err() || !goes_on {
                    return;
                }
            }
        });
        Self { empty, filled }
    }

    fn give(&self, memory: Memory) {
        // The thread has gone if it has met the end.
        let _ = self.empty.send(memory);
    }

    fn next_part(&self) -> anyhow::Result<Part> {
        loop {
            match self.filled.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => CANCELLATION.check()?,
                received => {
                    let part = received?.context("cannot read the input")?;
                    if !part.is_full() {
                        // Ctrl-C ends the pipe's writer too, and that end of the input may come before our own signal.
                        std::thread::sleep(CHECK_INTERVAL);
                    }
                    CANCELLATION.check()?;
                    return Ok(part);
                }
            }
        }
    }
}

fn fill(mut memory: Memory, input: &mut impl Read) -> io::Result<Part> {
    let room = memory.as_mut_slice().expect("the memory is on the host");
    let mut bytes = 0;
    while bytes < room.len() {
        match input.read(&mut room[bytes..]) {
            Ok(0) => break,
            Ok(count) => bytes += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Part { memory, bytes })
}

/// The size of an upload's part with this index, if the first is wanted to have so many bytes.
fn size_of_part(wanted_bytes: usize, index: usize) -> usize {
    let doubled = wanted_bytes.max(PART_BYTES_MIN) << (index / PARTS_PER_SIZE);
    doubled.min(PART_BYTES_MAX)
}

pub struct PipeCopy<'a> {
    pub client: &'a Client,
    pub report: &'a Report,
    pub part_bytes: usize,
}

impl PipeCopy<'_> {
    /// Stores all of the input. The object appears only if the input has ended, and no signal has come.
    pub fn upload(&self, input: Box<dyn Read + Send>, object: &Object) -> anyhow::Result<u64> {
        let reader = Reader::start(input);
        for index in 0..PARTS_AT_ONCE {
            reader.give(self.client.allocate(size_of_part(self.part_bytes, index))?);
        }
        let first = reader.next_part()?;
        if !first.is_full() {
            let stored = self
                .client
                .put(&object.bucket, &object.key, &first.memory, ..first.bytes)?;
            self.report.note_fallback(stored.fallback.as_ref());
            return Ok(stored.bytes);
        }
        let mut upload = StreamedUpload::begin(self.client, object.bucket.clone(), object.key.clone())?;
        let sent = self.send_parts(&mut upload, first, &reader);
        if sent.is_err() {
            upload.abort(self.client)?;
        }
        sent
    }

    fn send_parts(&self, upload: &mut StreamedUpload, mut part: Part, reader: &Reader) -> anyhow::Result<u64> {
        let mut total_bytes = 0;
        for index in 0.. {
            if part.bytes > 0 {
                upload.add(self.client, std::iter::once(part.memory.piece(..part.bytes)?))?;
            }
            total_bytes += part.bytes as u64;
            self.report.bar.inc(part.bytes as u64);
            if !part.is_full() {
                break;
            }
            let bytes = size_of_part(self.part_bytes, index + PARTS_AT_ONCE);
            reader.give(if bytes == part.bytes {
                part.memory
            } else {
                self.client.allocate(bytes)?
            });
            part = reader.next_part()?;
        }
        upload.complete(self.client)?;
        Ok(total_bytes)
    }

    /// Gives one version of an object to `write`, in order.
    pub fn download(&self, object: &Object, mut write: impl FnMut(&[u8]) -> io::Result<()>) -> anyhow::Result<u64> {
        std::thread::scope(|scope| {
            // The fetcher stops when our ends of these are dropped.
            let (empty, memories) = mpsc::channel();
            let (parts, filled) = mpsc::channel();
            for _ in 0..PARTS_AT_ONCE {
                empty.send(self.client.allocate(self.part_bytes)?)?;
            }
            let fetcher = scope.spawn(|| CANCELLATION.cover(|| self.fetch_parts(object, memories, parts)));
            for Part { memory, bytes } in filled {
                let data = memory.as_slice().expect("the memory is on the host");
                write(&data[..bytes]).context("cannot write to the pipe")?;
                // The fetcher has gone if it has met the end.
                let _ = empty.send(memory);
            }
            Ok(fetcher.join().expect("the fetcher does not panic")?)
        })
    }

    fn fetch_parts(&self, object: &Object, memories: Receiver<Memory>, parts: Sender<Part>) -> Result<u64, s3::Error> {
        let mut offset = 0;
        let mut etag = String::new();
        for mut memory in memories {
            let get = Get::new(&object.key, [memory.piece_mut(..)?]).at(offset);
            let fetched = self.client.get_pieces(&object.bucket, get.of_version(&etag))?;
            self.report.note_fallback(fetched.fallback.as_ref());
            offset += fetched.bytes;
            etag = fetched.etag;
            let bytes = usize::try_from(fetched.bytes).expect("it fits the memory");
            if parts.send(Part { memory, bytes }).is_err() || offset >= fetched.object_bytes {
                break;
            }
        }
        Ok(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_stream_hold_the_largest_object() {
        let sizes = (0..10_000).map(|index| size_of_part(1, index));
        assert!(sizes.clone().all(|bytes| (5 << 20..=2 << 30).contains(&bytes)));
        assert!(sizes.sum::<usize>() >= 5 << 40);
    }
}
