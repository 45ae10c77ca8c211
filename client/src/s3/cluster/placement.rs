//! What a target says of its cluster, and of one bucket's shards.

use http::Method;
use kantele_placement::names::{BUCKET_PARAMETER, PLACEMENT_KEY};
use kantele_placement::{KeyHash, ShardHash};
use kantele_token::discovery;
use serde::Deserialize;

use crate::s3::error::Error;
use crate::s3::http::{HttpClient, S3Request};

#[derive(Deserialize)]
pub struct Placement {
    #[serde(default, rename = "Cache")]
    pub is_cache: bool,
    #[serde(default, rename = "Shard")]
    pub shards: Vec<Shard>,
    /// The addresses of the live targets.
    #[serde(default, rename = "Target")]
    pub targets: Vec<String>,
}

#[derive(Deserialize)]
#[serde(from = "ShardElement")]
pub struct Shard {
    pub name: String,
    hash: ShardHash,
    /// The address of the target that serves the shard, if one does.
    pub owner: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ShardElement {
    name: String,
    owner: Option<String>,
}

impl From<ShardElement> for Shard {
    fn from(ShardElement { name, owner }: ShardElement) -> Self {
        let hash = ShardHash::of(&name);
        Self { name, hash, owner }
    }
}

impl Placement {
    /// Asks once. Without a bucket, the answer has only the targets.
    pub fn fetch(http: &HttpClient, bucket: Option<&str>) -> Result<Self, Error> {
        let mut request = S3Request::new(Method::GET, discovery::BUCKET, PLACEMENT_KEY);
        if let Some(bucket) = bucket {
            request = request.parameter(BUCKET_PARAMETER, bucket);
        }
        http.send_once(&request, &[])?.document()
    }

    /// The place in `shards` of the one that has a key, of those that are not passed over.
    pub fn home(&self, bucket: &str, key: &str, passed_over: &[String]) -> Option<usize> {
        let shards = self.shards.iter().enumerate();
        let eligible = shards.filter(|(_, shard)| !passed_over.contains(&shard.name));
        let (place, _) = KeyHash::of(bucket, key).pick(eligible, |(_, shard)| shard.hash)?;
        Some(place)
    }
}
