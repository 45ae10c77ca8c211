//! Cutting a call into rounds, and running them side by side.
//!
//! Invariants:
//! - A round is within every limit of a batch.
//! - The rounds are runs of the call's keys, so their results come out in the keys' order.

use kantele_batch::limits::{KEYS_MAX, MANIFEST_BYTES_MAX, MEMORIES_MAX, PIECES_PER_KEY_MAX};
use kantele_batch::{Entry, ManifestWriter};

use crate::s3::error::Error;
use crate::s3::http::check_bucket;
use crate::s3::memory::{Memory, Span};
use crate::s3::transfer::{ObjectCall, StagingPool, run_parts};
use crate::s3::transport::ServerLink;

/// The most that one request moves straight to or from the caller's memory. It is answered well within any time-out.
const DIRECT_BYTES_MAX: usize = 256 << 20;
/// Rounds through staging memory or bodies are short, so that the client copies one while the server works on another.
const COPIED_BYTES_ENOUGH: usize = 2 << 20;
const COPIED_VALUE_BYTES_MAX: usize = 64 << 20;
/// Room for the tokens of a manifest.
const TOKENS_BYTES_MAX: usize = 64 << 10;
/// No S3 server takes a longer key or ETag.
const TEXT_BYTES_MAX: usize = 1024;
/// How many plain requests run at once, at least, for a server that has no batches.
const PLAIN_IN_FLIGHT_MIN: usize = 16;

/// The result for each key of a call or a round. The outer error is one of the whole call.
pub type Results<T> = Result<Vec<Result<T, Error>>, Error>;

/// The bucket that a call is about, and what the call's requests need from their client.
pub struct BatchCall<'a> {
    pub link: &'a ServerLink,
    pub staging: &'a StagingPool,
    pub bucket: &'a str,
    /// In a cluster, the shard that has all of the call's keys.
    pub shard: Option<ShardChoice<'a>>,
}

#[derive(Clone, Copy)]
pub struct ShardChoice<'a> {
    pub name: &'a str,
    /// Whether the shard is to take a cache's keys even if it finds that they are another's.
    pub takes_any_keys: bool,
}

/// How the keys of a round travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// In a batch, straight to or from the caller's memory.
    Direct,
    /// In a batch, through staging memory.
    Staged,
    /// One key, by plain requests.
    Plain,
}

/// The keys of a round so far, and how much of each limit they take.
struct Round<'m> {
    way: Way,
    keys: usize,
    bytes: usize,
    manifest_bytes: usize,
    memories: Vec<&'m Memory>,
}

impl<'m> Round<'m> {
    fn empty(way: Way) -> Self {
        Self {
            way,
            keys: 0,
            bytes: 0,
            manifest_bytes: TOKENS_BYTES_MAX,
            memories: Vec::new(),
        }
    }
}

/// Plans the rounds of a call, key by key.
pub struct Plan<'m> {
    link: &'m ServerLink,
    has_batches: bool,
    rounds: Vec<Round<'m>>,
    /// The memories of the key that is being added.
    memories: Vec<&'m Memory>,
    last_checked: Option<&'m Memory>,
}

impl<'m> Plan<'m> {
    pub fn new(call: &BatchCall<'m>, key_count: usize) -> Result<Self, Error> {
        Ok(Self {
            link: call.link,
            has_batches: key_count > 0 && call.link.has_batches()?,
            rounds: Vec::new(),
            memories: Vec::new(),
            last_checked: None,
        })
    }

    pub fn add(&mut self, entry: &Entry<'_>, pieces: impl Iterator<Item = &'m Span<'m>>) -> Result<(), Error> {
        let goes_by_tokens = self.link.route.has_tokens();
        let mut bytes = 0;
        let mut piece_count = 0;
        let mut is_direct = true;
        self.memories.clear();
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            self.check(piece.memory())?;
            bytes += piece.len();
            piece_count += 1;
            is_direct = is_direct && piece_count <= PIECES_PER_KEY_MAX && piece.is_direct();
            if is_direct && goes_by_tokens && !has(&self.memories, piece.memory()) {
                self.memories.push(piece.memory());
            }
        }
        is_direct &= self.memories.len() <= MEMORIES_MAX;

        let (value_bytes_max, round_bytes_max) = if is_direct && goes_by_tokens {
            (DIRECT_BYTES_MAX, DIRECT_BYTES_MAX)
        } else {
            (COPIED_VALUE_BYTES_MAX, COPIED_BYTES_ENOUGH)
        };
        let has_long_text = entry.key.len().max(entry.etag.len()) > TEXT_BYTES_MAX;
        let way = if !self.has_batches || bytes > value_bytes_max || has_long_text {
            Way::Plain
        } else if is_direct {
            Way::Direct
        } else {
            Way::Staged
        };
        if way != Way::Direct {
            self.memories.clear();
            piece_count = 1;
        }
        let manifest_bytes = ManifestWriter::entry_bytes_max(entry, piece_count);
        self.add_to_round(way, bytes, round_bytes_max, manifest_bytes);
        Ok(())
    }

    fn check(&mut self, memory: &'m Memory) -> Result<(), Error> {
        if !self.last_checked.is_some_and(|last| std::ptr::eq(last, memory)) {
            memory.check_usable_with(self.link)?;
            self.last_checked = Some(memory);
        }
        Ok(())
    }

    fn add_to_round(&mut self, way: Way, bytes: usize, round_bytes_max: usize, manifest_bytes: usize) {
        let has_room = |round: &Round<'m>| {
            let new_memories = self.memories.iter().filter(|memory| !has(&round.memories, memory));
            round.way == way
                && way != Way::Plain
                && round.bytes + bytes <= round_bytes_max
                && round.manifest_bytes + manifest_bytes <= MANIFEST_BYTES_MAX
                && round.memories.len() + new_memories.count() <= MEMORIES_MAX
        };
        if !self.rounds.last().is_some_and(has_room) {
            self.rounds.push(Round::empty(way));
        }
        let round = self.rounds.last_mut().expect("there is one now");
        round.keys += 1;
        round.bytes += bytes;
        round.manifest_bytes += manifest_bytes;
        for &memory in &self.memories {
            if !has(&round.memories, memory) {
                round.memories.push(memory);
            }
        }
    }

    pub fn finish(self) -> Rounds {
        let in_flight = self.link.config.in_flight;
        Rounds {
            sizes: self.rounds.iter().map(|round| (round.way, round.keys)).collect(),
            in_flight: if self.has_batches {
                in_flight
            } else {
                in_flight.max(PLAIN_IN_FLIGHT_MIN)
            },
        }
    }
}

pub fn check_call(bucket: &str, key_count: usize) -> Result<(), Error> {
    if key_count > KEYS_MAX {
        let message = format!("a batch may have {KEYS_MAX} keys, and this one has {key_count}");
        return Err(Error::Config(message));
    }
    check_bucket(bucket).map(drop)
}

fn has(memories: &[&Memory], wanted: &Memory) -> bool {
    memories.iter().any(|&memory| std::ptr::eq(memory, wanted))
}

pub struct Rounds {
    /// The way of each round, and the number of its keys.
    sizes: Vec<(Way, usize)>,
    in_flight: usize,
}

impl Rounds {
    /// Runs `work` on the items of each round.
    pub fn run<I: Send, T: Send>(
        self,
        call: &BatchCall<'_>,
        items: Vec<I>,
        work: impl Fn(Way, Vec<I>) -> Results<T> + Sync,
    ) -> Results<T> {
        let mut items = items.into_iter();
        let sizes = self.sizes.into_iter();
        let rounds = sizes.map(|(way, keys)| (way, items.by_ref().take(keys).collect()));
        let results = run_parts(&call.link.helpers, rounds, self.in_flight, |(way, items)| {
            work(way, items)
        })?;
        Ok(results.into_iter().flatten().collect())
    }
}

impl<'a> BatchCall<'a> {
    pub(super) fn object(&self, key: &'a str) -> Result<ObjectCall<'a>, Error> {
        ObjectCall::new(self.link, self.staging, self.bucket, key)
    }
}

/// The results of a round that is one key's plain requests. An error that every other key would meet too ends the call.
pub fn alone<T>(result: Result<T, Error>) -> Results<T> {
    match result {
        Err(error) if !error.is_of_one_key() => Err(error),
        result => Ok(vec![result]),
    }
}
