//! Finding where a request is served.
//!
//! Invariants:
//! - A request enters a shard only while the catalog names this target as its owner. Unless the request is about a cache,
//!   that must be under a lease which still holds.
//! - Between looking whether a shard admits requests and counting as one of them, a request does not yield.

use std::borrow::Cow;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use kantele_placement::names::SHARD_PARAMETER;
use kantele_runtime::{Device, timeout};

use super::answers::is_call;
use super::forwarding::forward;
use crate::cluster::records::{BucketRecord, Phase};
use crate::cluster::{Neighbours, Stamp, Unavailable, View, home_among, shard_is_down};
use crate::http::Response;
use crate::operations::operation::{Needs, OnBucket};
use crate::operations::route::route;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;
use crate::state::{ServedShard, Worker};
use crate::transport::window::Failure;

/// How long a request waits for a shard that is being handed over. Most clients give up after a minute.
const HOLD_TIME_MAX: Duration = Duration::from_secs(45);
/// How often a request that waits looks again, if there is no news.
const HOLD_INTERVAL: Duration = Duration::from_millis(50);
/// How long a forwarded request waits for this target's catalog to be as new as its sender's.
const CATCH_UP_TIME_MAX: Duration = Duration::from_secs(2);
/// How long a request waits for a renewal of the store's own lease that is late.
const RENEWAL_TIME_MAX: Duration = Duration::from_secs(1);
/// A request is passed on once, and once more for each handover that it meets.
const HOPS_MAX: u8 = 4;

pub enum Site<D: Device> {
    /// The request is about no key, or about a bucket that does not exist.
    Catalog,
    Here(Rc<ServedShard<D>>),
    /// Another target has served the request.
    Elsewhere(Response),
}

/// The shard that a request is for.
struct Wanted<'a> {
    shard: &'a str,
    needs_lease: bool,
    /// Whether the next shard will do if this one's owner cannot be reached, as for a cache's key.
    has_substitutes: bool,
}

pub struct Router<'a, D: Device> {
    pub worker: &'a Worker<D>,
    pub request: &'a Request,
    /// Present if the request comes from another target.
    pub stamp: Option<&'a Stamp>,
    pub client: IpAddr,
    pub idle_timeout: Duration,
}

fn is_batch(request: &Request) -> bool {
    let is_routed_as_one = |needs| matches!(needs, Needs::Bucket(_, OnBucket::Batch(_)));
    request.has(kantele_batch::names::KIND) && route(request).is_ok_and(|operation| is_routed_as_one(operation.needs))
}

impl<D: Device> Router<'_, D> {
    /// Finds the request's site. `view` becomes the one by which that was found. A forwarded request takes its body along.
    pub async fn find_site(&self, view: &mut Cow<'_, View>, body: &mut Option<Incoming>) -> Result<Site<D>, Failure> {
        self.catch_up(view).await?;
        let mut unreachable = Vec::new();
        let mut held_since = None;
        loop {
            let Some(wanted) = self.wanted(view, &unreachable)? else {
                return Ok(Site::Catalog);
            };
            let shard = wanted.shard;
            let neighbours = Neighbours {
                view,
                peers: &self.worker.peers,
                idle_timeout: self.idle_timeout,
            };
            let owner = neighbours.owner_of(shard)?;
            if owner.address != view.cluster.address {
                let hops = self.stamp.map_or(0, |stamp| stamp.hops);
                if hops >= HOPS_MAX {
                    let cause = format!(
                        "The request goes round in a circle: {} may lead to another target",
                        owner.address
                    );
                    return Err(Code::ServiceUnavailable.because(cause).into());
                }
                match neighbours.link_to(shard, owner).await {
                    Ok(link) => {
                        let stamp = neighbours.stamp(shard, owner, self.client, hops);
                        let body = body.take().expect("a request is forwarded once");
                        return Ok(Site::Elsewhere(
                            forward(neighbours, link, &stamp, self.request, body).await?,
                        ));
                    }
                    Err(no_link) if wanted.has_substitutes && no_link.is_owner_away => {
                        unreachable.push(shard.to_owned())
                    }
                    Err(no_link) => return Err(no_link.error.into()),
                }
                continue;
            }

            if let Some(served) = self.worker.shard(shard).filter(|served| served.open.is_admitting()) {
                confirm_store(&served).await?;
                if wanted.needs_lease && !view.cluster.lease.holds(owner.lease) {
                    return Err(S3Error::from(Unavailable::NoLease).into());
                }
                return Ok(Site::Here(served));
            }
            let news = view.cluster.news();
            if view.cluster.catalog().revision == view.catalog.revision {
                let may_wait = held_since.get_or_insert_with(Instant::now).elapsed() < HOLD_TIME_MAX;
                if owner.phase != Phase::Moving || !may_wait {
                    return Err(shard_is_down(shard, "its store is not open").into());
                }
                // Either is a reason to look again.
                let _ = timeout(HOLD_INTERVAL, news).await;
            }
            *view = Cow::Owned(View::latest(&view.cluster));
        }
    }

    async fn catch_up(&self, view: &mut Cow<'_, View>) -> Result<()> {
        let Some(stamp) = self.stamp.filter(|stamp| stamp.revision > view.catalog.revision) else {
            return Ok(());
        };
        // A target that has lost etcd does not catch up, and its caches go on.
        if view.require_current().is_ok() {
            let has_caught_up = view
                .cluster
                .wait_for(CATCH_UP_TIME_MAX, |now| now.revision >= stamp.revision);
            if !has_caught_up.await {
                return Err(Unavailable::Late.into());
            }
        }
        *view = Cow::Owned(View::latest(&view.cluster));
        Ok(())
    }

    fn wanted<'a>(&'a self, view: &'a View, unreachable: &[String]) -> Result<Option<Wanted<'a>>> {
        let request = self.request;
        if let Some(stamp) = self.stamp.filter(|_| is_call(request)) {
            return Ok(Some(Wanted {
                shard: &stamp.shard,
                // That depends on the call's bucket, which is in its body.
                needs_lease: false,
                has_substitutes: false,
            }));
        }
        let is_for_a_shard = !request.key.is_empty() || is_batch(request);
        if !is_for_a_shard || !view.catalog.buckets.contains_key(&request.bucket) {
            return Ok(None);
        }
        let bucket = view.bucket(&request.bucket)?;
        let (shard, has_substitutes) = match self.stamp {
            _ if request.key.is_empty() => (self.shard_of_batch(view, bucket)?, false),
            // Two targets may differ on which shards are live. The first one decides.
            Some(stamp) if bucket.is_cache => (stamp.shard.as_str(), false),
            _ => {
                let shards = view.shards_of(bucket)?.iter();
                let reachable = shards.filter(|name| !unreachable.contains(&name.text));
                let home = home_among(reachable, &bucket.name, &request.key);
                let home = home.ok_or(Code::ServiceUnavailable.because("No shard can be reached"))?;
                (home, bucket.is_cache)
            }
        };
        Ok(Some(Wanted {
            shard,
            needs_lease: !bucket.is_cache,
            has_substitutes,
        }))
    }

    fn shard_of_batch<'a>(&self, view: &'a View, bucket: &'a BucketRecord) -> Result<&'a str> {
        match (self.request.parameter(SHARD_PARAMETER), view.shards_of(bucket)?) {
            (None, [only]) => Ok(&only.text),
            (None, _) => Code::InvalidArgument.fail(format!(
                "The bucket has several shards, so a batch needs the parameter {SHARD_PARAMETER}"
            )),
            (Some(named), shards) => match shards.iter().find(|name| name.text == named) {
                Some(name) => Ok(&name.text),
                None => Code::WrongShard.fail("The batch names a shard that its bucket does not have now"),
            },
        }
    }
}

/// Fails if the store's own lease is not renewed soon. Its storage is out of reach then, and the shard will fail over.
async fn confirm_store<D: Device>(served: &ServedShard<D>) -> Result<()> {
    let lease = served.local.store().lease();
    if lease.is_valid() {
        return Ok(());
    }
    let shard = &served.open.name;
    match timeout(RENEWAL_TIME_MAX, lease.confirm()).await {
        Ok(confirmed) => confirmed.map_err(|cause| shard_is_down(shard, cause)),
        Err(_) => Err(shard_is_down(shard, "its bdevs do not answer")),
    }
}
