//! A batch's manifest, parsed.

use kantele_batch::{Entry, Kind, Malformed, ManifestReader, Pieces};
use kantele_runtime::yield_now;

use crate::context::Visit;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::check_key;
use crate::transport::batch::Manifest;
use crate::transport::window::Memories;

/// Other tasks run after so many entries and pieces have been parsed.
const STEPS_PER_SLICE: usize = 4096;

pub struct Batch<'a> {
    /// `None` if the values travel in the bodies.
    pub memories: Option<Memories>,
    pub items: Vec<Item<'a>>,
}

/// What a batch says about one key.
pub struct Item<'a> {
    pub entry: Entry<'a>,
    pub pieces: Pieces<'a>,
    /// The length of the pieces together.
    pub bytes: u64,
}

impl From<Malformed> for S3Error {
    fn from(cause: Malformed) -> Self {
        Code::InvalidArgument.because(format!("The batch's manifest is not valid: {cause}"))
    }
}

impl<'a> Batch<'a> {
    pub async fn parse(kind: Kind, manifest: &'a Manifest) -> Result<Self> {
        let (names, mut reader) = ManifestReader::begin(kind, &manifest.bytes)?;
        let memories = Memories::parse(&names)?;
        let mut items = Vec::with_capacity(manifest.key_count);
        let mut steps = 0;
        for _ in 0..manifest.key_count {
            let (entry, pieces) = reader.entry()?;
            let bytes = pieces.bytes();
            items.push(Item { entry, pieces, bytes });
            steps += 1 + pieces.iter().len();
            if steps >= STEPS_PER_SLICE {
                steps = 0;
                yield_now().await;
            }
        }
        reader.finish()?;
        Ok(Self { memories, items })
    }

    /// Refuses a batch with a key that no plain request would look for on this shard.
    pub async fn require_keys_of(&self, visit: &Visit<'_>) -> Result<()> {
        for (index, item) in self.items.iter().enumerate() {
            if item.key().is_ok_and(|key| !visit.is_home_of(visit.bucket, key)) {
                let shard = &visit.shard.name;
                return Code::WrongShard.fail(format!(
                    "The batch's key number {index} does not belong to shard {shard}"
                ));
            }
            pace(index).await;
        }
        Ok(())
    }
}

impl<'a> Item<'a> {
    pub fn key(&self) -> Result<&'a str> {
        match str::from_utf8(self.entry.key) {
            Ok("") => Code::InvalidArgument.fail("A key must not be empty"),
            Ok(key) => check_key(key).map(|()| key),
            Err(_) => Code::InvalidArgument.fail("A key must be UTF-8"),
        }
    }
}
