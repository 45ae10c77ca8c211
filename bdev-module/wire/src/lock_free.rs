//! The rings of Kantele's extension: one producer each, no locks, and doorbells only for a side that sleeps.
//!
//! A client has at most [`IN_FLIGHT_MAX`] requests between its push and its pop, so neither ring can fill, and no
//! consumer's cursor has to be shared. A client that breaks that rule overwrites only its own requests.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use crate::entry::Entry;
use crate::{Completion, Corrupt, IN_FLIGHT_MAX, Opcode, Range, SharedMemory, Submission};

const SLOTS: u64 = 512;
const MAGIC: u64 = u64::from_le_bytes(*b"KANTRNG1");
/// Two cache lines, because processors fetch them in pairs.
const LINE_WORDS: usize = 16;

/// Where one direction lies, in words.
#[derive(Clone, Copy)]
struct Layout {
    cursor: usize,
    /// Set by the consumer before it sleeps.
    wants_doorbell: usize,
    entries: usize,
}

const SUBMISSIONS: Layout = Layout {
    cursor: LINE_WORDS,
    wants_doorbell: 2 * LINE_WORDS,
    entries: 512,
};
const COMPLETIONS: Layout = Layout {
    cursor: 3 * LINE_WORDS,
    wants_doorbell: 4 * LINE_WORDS,
    entries: 512 + 4 * 512,
};
pub const LOCK_FREE_RING_BYTES: usize = 8 * (COMPLETIONS.entries + 2 * 512);

/// Shared memory as 64-bit words. It is a trait so that a model checker can stand in for it.
pub trait Words {
    fn load(&self, index: usize, order: Ordering) -> u64;
    fn store(&self, index: usize, value: u64, order: Ordering);
    fn fence(order: Ordering);
}

impl Words for SharedMemory {
    #[inline]
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.u64_at(8 * index).load(order)
    }

    #[inline]
    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.u64_at(8 * index).store(value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }
}

#[derive(Default)]
struct Producer {
    pushed: u64,
    published: u64,
    /// The consumer's sleep that a doorbell was last rung for.
    rung_for: u64,
}

impl Producer {
    #[inline]
    fn push<const N: usize>(&mut self, memory: &impl Words, layout: Layout, entry: [u64; N]) {
        let slot = layout.entries + N * (self.pushed % SLOTS) as usize;
        entry
            .into_iter()
            .enumerate()
            .for_each(|(index, word)| memory.store(slot + index, word, Relaxed));
        self.pushed += 1;
    }

    #[inline]
    fn publish<W: Words>(&mut self, memory: &W, layout: Layout) -> bool {
        if std::mem::replace(&mut self.published, self.pushed) == self.pushed {
            return false;
        }
        memory.store(layout.cursor, self.pushed, Release);
        // Pairs with the fence in `Consumer::prepare_to_sleep`: it sees the cursor, or we see its wish.
        W::fence(SeqCst);
        let sleep = memory.load(layout.wants_doorbell, Relaxed);
        sleep != 0 && std::mem::replace(&mut self.rung_for, sleep) != sleep
    }
}

#[derive(Default)]
struct Consumer {
    popped: u64,
    /// Each sleep has a number of its own, so that the producer rings once for it and never writes to its line.
    sleeps: u64,
    is_asleep: bool,
}

impl Consumer {
    #[inline]
    fn pop_all<const N: usize>(
        &mut self,
        memory: &impl Words,
        layout: Layout,
        limit: usize,
        mut take: impl FnMut([u64; N]),
    ) -> Result<usize, Corrupt> {
        let available = memory.load(layout.cursor, Acquire).wrapping_sub(self.popped);
        if available == 0 {
            return Ok(0);
        } else if available > IN_FLIGHT_MAX.into() {
            return Err(Corrupt("its cursor has run ahead, or backwards"));
        }
        if std::mem::take(&mut self.is_asleep) {
            memory.store(layout.wants_doorbell, 0, Relaxed);
        }
        let count = limit.min(available.try_into().expect("it is small"));
        for _ in 0..count {
            let slot = layout.entries + N * (self.popped % SLOTS) as usize;
            take(std::array::from_fn(|index| memory.load(slot + index, Relaxed)));
            self.popped += 1;
        }
        Ok(count)
    }

    fn prepare_to_sleep<W: Words>(&mut self, memory: &W, layout: Layout) -> bool {
        (self.sleeps, self.is_asleep) = (self.sleeps + 1, true);
        memory.store(layout.wants_doorbell, self.sleeps, Relaxed);
        W::fence(SeqCst);
        memory.load(layout.cursor, Relaxed) == self.popped
    }
}

/// The client's private half of the rings.
#[derive(Default)]
pub struct ClientEnd(Producer, Consumer);

impl ClientEnd {
    /// Prepares zeroed memory of [`LOCK_FREE_RING_BYTES`].
    pub fn new(memory: &impl Words) -> Self {
        memory.store(0, MAGIC, Relaxed);
        Self::default()
    }

    /// The token has 48 bits.
    #[inline]
    pub fn push(
        &mut self,
        memory: &impl Words,
        Submission {
            range,
            opcode,
            is_scatter,
            token,
        }: &Submission,
    ) {
        let command = token << 16 | u64::from(*is_scatter) << 8 | *opcode as u64;
        self.0.push(
            memory,
            SUBMISSIONS,
            [range.address, range.bytes, range.device_offset, command],
        );
    }

    /// Shows the server what has been pushed, and returns whether it needs a doorbell.
    #[inline]
    pub fn publish(&mut self, memory: &impl Words) -> bool {
        self.0.publish(memory, SUBMISSIONS)
    }

    #[inline]
    pub fn pop_all(&mut self, memory: &impl Words, mut take: impl FnMut(Completion)) -> Result<usize, Corrupt> {
        self.1.pop_all(memory, COMPLETIONS, usize::MAX, |[token, code]| {
            take(Completion::from_code(token, code))
        })
    }

    /// Asks for a doorbell, and returns false if there is something to pop after all.
    pub fn prepare_to_sleep(&mut self, memory: &impl Words) -> bool {
        self.1.prepare_to_sleep(memory, COMPLETIONS)
    }
}

/// The server's private half of the rings. Its methods mirror those of [`ClientEnd`].
#[derive(Default)]
pub struct ServerEnd(Producer, Consumer);

impl ServerEnd {
    /// The memory has [`LOCK_FREE_RING_BYTES`].
    pub fn new(memory: &impl Words) -> Result<Self, Corrupt> {
        let is_ring = memory.load(0, Relaxed) == MAGIC;
        if is_ring {
            Ok(Self::default())
        } else {
            Err(Corrupt("it does not start with the magic number"))
        }
    }

    #[inline]
    pub fn push(&mut self, memory: &impl Words, completion: &Completion) {
        let bytes = completion.encode();
        let words = [0, 8].map(|offset| u64::from_le_bytes(crate::field(&bytes, offset)));
        self.0.push(memory, COMPLETIONS, words);
    }

    #[inline]
    pub fn publish(&mut self, memory: &impl Words) -> bool {
        self.0.publish(memory, COMPLETIONS)
    }

    #[inline]
    pub fn pop_all(
        &mut self,
        memory: &impl Words,
        limit: usize,
        mut take: impl FnMut(Submission),
    ) -> Result<usize, Corrupt> {
        self.1.pop_all(
            memory,
            SUBMISSIONS,
            limit,
            |[address, bytes, device_offset, command]| {
                let ([opcode, flags, ..], range) = (
                    command.to_le_bytes(),
                    Range {
                        address,
                        bytes,
                        device_offset,
                    },
                );
                take(Submission {
                    range,
                    opcode: Opcode::from(opcode),
                    is_scatter: flags & 1 != 0,
                    token: command >> 16,
                });
            },
        )
    }

    pub fn prepare_to_sleep(&mut self, memory: &impl Words) -> bool {
        self.1.prepare_to_sleep(memory, SUBMISSIONS)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use loom::sync::atomic::AtomicU64;
    use loom::sync::mpsc;

    use super::*;

    /// Only the words that two requests touch, since each costs the checker time.
    struct Model(BTreeMap<usize, AtomicU64>);

    impl Model {
        fn new() -> Arc<Self> {
            let used = |layout: Layout, words| {
                [layout.cursor, layout.wants_doorbell]
                    .into_iter()
                    .chain((layout.entries..).take(words))
            };
            let words = std::iter::once(0)
                .chain(used(SUBMISSIONS, 8))
                .chain(used(COMPLETIONS, 4));
            Arc::new(Self(words.map(|index| (index, AtomicU64::new(0))).collect()))
        }
    }

    impl Words for Model {
        fn load(&self, index: usize, order: Ordering) -> u64 {
            self.0[&index].load(order)
        }

        fn store(&self, index: usize, value: u64, order: Ordering) {
            self.0[&index].store(value, order);
        }

        fn fence(order: Ordering) {
            loom::sync::atomic::fence(order);
        }
    }

    fn request(token: u64) -> Submission {
        let range = Range {
            address: token + 10,
            bytes: token + 20,
            device_offset: token + 30,
        };
        Submission {
            range,
            opcode: Opcode::Write,
            is_scatter: token == 1,
            token,
        }
    }

    /// A lost doorbell shows as a deadlock, and an entry that is read too early as a wrong value.
    #[test]
    fn every_interleaving_delivers_whole_entries_and_loses_no_doorbell() {
        let mut checker = loom::model::Builder::new();
        checker.preemption_bound = Some(3);
        checker.check(|| {
            let (memory, (ring_server, server_bell), (ring_client, client_bell)) =
                (Model::new(), mpsc::channel(), mpsc::channel());
            let (mut client, shared) = (ClientEnd::new(&*memory), memory.clone());
            let serving = loom::thread::spawn(move || {
                let (memory, mut served) = (&*shared, 0);
                let mut server = ServerEnd::new(memory).unwrap();
                while served < 2 {
                    let mut taken = Vec::new();
                    server.pop_all(memory, 1, |submission| taken.push(submission)).unwrap();
                    if let [submission] = taken[..] {
                        served += 1;
                        assert_eq!(submission, request(served));
                        server.push(
                            memory,
                            &Completion {
                                token: served,
                                result: Ok(served + 40),
                            },
                        );
                        if server.publish(memory) {
                            ring_client.send(()).unwrap();
                        }
                    } else if server.prepare_to_sleep(memory) {
                        server_bell.recv().unwrap();
                    }
                }
                (server_bell, ring_client)
            });
            for token in [1, 2] {
                client.push(&*memory, &request(token));
                if client.publish(&*memory) {
                    ring_server.send(()).unwrap();
                }
            }
            let mut completions = Vec::new();
            while completions.len() < 2 {
                let popped = client
                    .pop_all(&*memory, |completion| completions.push(completion))
                    .unwrap();
                if popped == 0 && client.prepare_to_sleep(&*memory) {
                    client_bell.recv().unwrap();
                }
            }
            assert_eq!(
                completions,
                [1, 2].map(|token| Completion {
                    token,
                    result: Ok(token + 40)
                })
            );
            drop(serving.join().unwrap());
        });
    }
}
