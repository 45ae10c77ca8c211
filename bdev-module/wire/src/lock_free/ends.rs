//! The two ends of the lock-free rings, and where the rings lie in their memory.

use std::sync::atomic::Ordering::Relaxed;

use super::queue::{Consumer, Layout, Producer, WORD_BYTES, Words};
use crate::entry::{Completion, Opcode, Range, Submission};
use crate::ring_rules::{Corrupt, SLOTS};

/// The first word of the memory.
const MAGIC: u64 = u64::from_le_bytes(*b"KANTRNG1");
/// Counts and wishes lie two cache lines apart, because processors fetch lines in pairs.
const SPACING_WORDS: usize = 16;
/// The entries start on the second page.
const HEADER_WORDS: usize = 512;
const SUBMISSION_WORDS: usize = 4;
const COMPLETION_WORDS: usize = 2;

pub const SUBMISSIONS: Layout = Layout {
    published: SPACING_WORDS,
    wish: 2 * SPACING_WORDS,
    entries: HEADER_WORDS,
};
pub const COMPLETIONS: Layout = Layout {
    published: 3 * SPACING_WORDS,
    wish: 4 * SPACING_WORDS,
    entries: SUBMISSIONS.entries + SLOTS as usize * SUBMISSION_WORDS,
};
/// The size of the memory that holds both rings.
pub const LOCK_FREE_RING_BYTES: usize = WORD_BYTES * (COMPLETIONS.entries + SLOTS as usize * COMPLETION_WORDS);

// The offsets that `docs/gusli.md` gives.
const _: () = assert!(WORD_BYTES * SUBMISSIONS.entries == 4096 && WORD_BYTES * COMPLETIONS.entries == 20_480);

// The last word of a submission has the opcode in its lowest byte, then a byte of flags, and then the token.
const SCATTER_FLAG: u64 = 1 << 8;
const TOKEN_SHIFT: u32 = 16;

#[inline]
fn encode(submission: &Submission) -> [u64; SUBMISSION_WORDS] {
    let range = submission.range;
    let flags = if submission.is_scatter { SCATTER_FLAG } else { 0 };
    let command = submission.token << TOKEN_SHIFT | flags | submission.opcode as u64;
    [range.address, range.bytes, range.device_offset, command]
}

#[inline]
fn decode([address, bytes, device_offset, command]: [u64; SUBMISSION_WORDS]) -> Submission {
    Submission {
        range: Range {
            address,
            bytes,
            device_offset,
        },
        opcode: Opcode::from(command.to_le_bytes()[0]),
        is_scatter: command & SCATTER_FLAG != 0,
        token: command >> TOKEN_SHIFT,
    }
}

/// The client's private half of the rings.
#[derive(Default)]
pub struct ClientEnd {
    submissions: Producer,
    completions: Consumer,
}

impl ClientEnd {
    /// Makes two empty rings of zeroed memory of [`LOCK_FREE_RING_BYTES`].
    pub fn new(shm: &impl Words) -> Self {
        shm.store(0, MAGIC, Relaxed);
        Self::default()
    }

    /// Writes a submission, whose token has at most 48 bits. The server sees it after [`ClientEnd::publish`].
    #[inline]
    pub fn push(&mut self, shm: &impl Words, submission: &Submission) {
        self.submissions.push(shm, SUBMISSIONS, encode(submission));
    }

    /// Shows the server what has been pushed, and returns whether the server needs a doorbell.
    #[inline]
    pub fn publish(&mut self, shm: &impl Words) -> bool {
        self.submissions.publish(shm, SUBMISSIONS)
    }

    /// Gives `take` each completion that the server has published, and returns how many there were.
    #[inline]
    pub fn pop_all(&mut self, shm: &impl Words, mut take: impl FnMut(Completion)) -> Result<usize, Corrupt> {
        let take_words = |words| take(Completion::from_words(words));
        self.completions.pop_all(shm, COMPLETIONS, usize::MAX, take_words)
    }

    /// Asks the server for a doorbell, and returns false if there is a completion to pop after all.
    pub fn prepare_to_sleep(&mut self, shm: &impl Words) -> bool {
        self.completions.prepare_to_sleep(shm, COMPLETIONS)
    }
}

/// The server's private half of the rings.
#[derive(Default)]
pub struct ServerEnd {
    submissions: Consumer,
    completions: Producer,
}

impl ServerEnd {
    /// Checks that a client's memory of [`LOCK_FREE_RING_BYTES`] holds rings.
    pub fn new(shm: &impl Words) -> Result<Self, Corrupt> {
        if shm.load(0, Relaxed) != MAGIC {
            return Err(Corrupt("it does not start with the magic number"));
        }
        Ok(Self::default())
    }

    /// Writes a completion. The client sees it after [`ServerEnd::publish`].
    #[inline]
    pub fn push(&mut self, shm: &impl Words, completion: &Completion) {
        self.completions.push(shm, COMPLETIONS, completion.to_words());
    }

    /// Shows the client what has been pushed, and returns whether the client needs a doorbell.
    #[inline]
    pub fn publish(&mut self, shm: &impl Words) -> bool {
        self.completions.publish(shm, COMPLETIONS)
    }

    /// Gives `take` a private copy of each published submission, up to `limit` of them, and returns how many it gave.
    #[inline]
    pub fn pop_all(
        &mut self,
        shm: &impl Words,
        limit: usize,
        mut take: impl FnMut(Submission),
    ) -> Result<usize, Corrupt> {
        let take_words = |words| take(decode(words));
        self.submissions.pop_all(shm, SUBMISSIONS, limit, take_words)
    }

    /// Asks the client for a doorbell, and returns false if there is a submission to pop after all.
    pub fn prepare_to_sleep(&mut self, shm: &impl Words) -> bool {
        self.submissions.prepare_to_sleep(shm, SUBMISSIONS)
    }
}
