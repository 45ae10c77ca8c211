//! Splitting a call about many keys by their shards. The shards' parts run side by side.
//!
//! Invariants:
//! - Each key ends with one result, in the call's order.

use super::calls::Try;
use super::directory::Directory;
use super::placement::{Placement, Shard};
use crate::s3::batch::{Results, ShardChoice};
use crate::s3::error::Error;
use crate::s3::transfer::run_parts;
use crate::s3::transport::ServerLink;

/// How many shards one call works with at once.
const SHARDS_AT_ONCE: usize = 16;

/// The keys of a call that go to one shard.
struct Part<'a, I> {
    shard: &'a Shard,
    /// Where each item's result goes among the call's.
    places: Vec<usize>,
    items: Vec<I>,
}

enum Outcome<T> {
    Done(Vec<Result<T, Error>>),
    /// The part is worth another try.
    Failed {
        error: Error,
        /// Whether a target has found the shard down too, and not only this client.
        is_confirmed: bool,
    },
}

/// Sorts items by their shards. Within a shard they keep their order.
fn split<'a, I>(
    placement: &'a Placement,
    items: Vec<(usize, I)>,
    home_of: impl Fn(&I) -> Option<usize>,
) -> Result<Vec<Part<'a, I>>, Error> {
    let empty_part = |shard| Part {
        shard,
        places: Vec::new(),
        items: Vec::new(),
    };
    let mut parts: Vec<_> = placement.shards.iter().map(empty_part).collect();
    for (place, item) in items {
        let part = &mut parts[home_of(&item).ok_or(Error::Protocol("a bucket has no shard"))?];
        part.places.push(place);
        part.items.push(item);
    }
    parts.retain(|part| !part.items.is_empty());
    Ok(parts)
}

impl Directory {
    /// Runs a call about many keys. `work` gets the items of one shard, with the choice of that shard.
    pub fn on_owners<I: Send, T: Send>(
        &self,
        bucket: &str,
        mut items: Vec<I>,
        key_of: impl Fn(&I) -> &str,
        work: impl Fn(&ServerLink, Option<ShardChoice<'_>>, &mut [I]) -> Results<T> + Sync,
    ) -> Results<T> {
        if !items.is_empty() && !self.is_cluster() {
            // The answer to this also tells whether there is a cluster.
            self.home.has_batches()?;
        }
        if items.is_empty() || !self.is_cluster() {
            return work(&self.home, None, &mut items);
        }

        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        let mut undone: Vec<(usize, I)> = items.into_iter().enumerate().collect();
        // The shards of a cache that are down. Their keys go to the others.
        let mut passed_over = Vec::new();
        let mut tries = self.tries();
        while !undone.is_empty() {
            let placement = match self.placement(bucket) {
                Ok(placement) => placement,
                Err(error) if error.may_pass_in_cluster() => {
                    tries.pause_after(error)?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            if placement.shards.iter().all(|shard| passed_over.contains(&shard.name)) {
                passed_over.clear();
            }
            // A placement that has just been fetched anew is as good as the shard's own.
            let takes_any_keys = placement.is_cache && tries.has_failed();
            let home_of = |item: &I| placement.home(bucket, key_of(item), &passed_over);
            let parts = split(&placement, std::mem::take(&mut undone), home_of)?;
            let tried = run_parts(&self.home.helpers, parts.into_iter(), SHARDS_AT_ONCE, |mut part| {
                let outcome = self.try_part(bucket, &mut part, takes_any_keys, &work)?;
                Ok((part, outcome))
            })?;

            let mut failure = None;
            for (part, outcome) in tried {
                match outcome {
                    Outcome::Done(done) => {
                        let keys = part.places.into_iter().zip(part.items);
                        for ((place, item), result) in keys.zip(done) {
                            match result {
                                // The shard has gone in the middle of the batch.
                                Err(error) if error.may_pass_in_cluster() => {
                                    undone.push((place, item));
                                    failure = Some(error);
                                }
                                result => results[place] = Some(result),
                            }
                        }
                    }
                    Outcome::Failed { error, is_confirmed } => {
                        if placement.is_cache && is_confirmed {
                            passed_over.push(part.shard.name.clone());
                        }
                        undone.extend(part.places.into_iter().zip(part.items));
                        failure = Some(error);
                    }
                }
            }
            if let Some(error) = failure {
                tries.pause_after(error)?;
            }
        }
        Ok(results
            .into_iter()
            .map(|result| result.expect("each key has been done"))
            .collect())
    }

    fn try_part<I, T>(
        &self,
        bucket: &str,
        part: &mut Part<'_, I>,
        takes_any_keys: bool,
        work: impl Fn(&ServerLink, Option<ShardChoice<'_>>, &mut [I]) -> Results<T>,
    ) -> Result<Outcome<T>, Error> {
        let direct = self.link_to_owner(part.shard);
        let is_forwarded = direct.is_none();
        let link = direct.unwrap_or_else(|| self.entry());
        let name = &part.shard.name;
        let choice = ShardChoice { name, takes_any_keys };
        match self.try_over(&link, bucket, || work(&link, Some(choice), &mut part.items)) {
            Try::Final(outcome) => outcome.map(Outcome::Done),
            Try::WorthRepeating(error) => Ok(Outcome::Failed {
                is_confirmed: is_forwarded && error.is_targets_own_503(),
                error,
            }),
        }
    }
}
