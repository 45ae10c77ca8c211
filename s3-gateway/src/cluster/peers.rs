//! Carrying a request to the owner of a shard, over connections that each worker keeps.
//!
//! Invariants:
//! - A link is idle only after its last answer has been read to the end. Dropping any other closes its connection,
//!   which the owner takes for a client that has hung up.
//! - The wait for an answer ends when the owner's lease does.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, select};
use futures_util::{Stream, StreamExt, stream};
use http::header::{CONNECTION, HOST};
use http::response::Parts;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use kantele_runtime::{sleep, timeout};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::calls::{self, Call, Refusal};
use super::catalog::Leased;
use super::membership::View;
use super::records::{OwnerRecord, Phase};
use super::stamp::{STAMP_HEADER, Stamp, Stamped};
use crate::budget::Budget;
use crate::http::{Outbound, OutboundBody};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::{time, xml};

/// The most idle links that one worker keeps to one target.
const IDLE_LINKS_MAX: usize = 256;
/// How often a request that waits for its answer looks whether the owner is still there.
const OWNER_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How many shards are asked at once for one request.
const CALLS_AT_ONCE: usize = 16;
/// More than any error document has.
const ERROR_BYTES_MAX: usize = 64 << 10;

/// One worker's connections to the other targets.
pub struct Peers {
    budget: Arc<Budget>,
    /// By the target's address, each with the time since which it is idle.
    idle: RefCell<HashMap<String, Vec<(Outbound, Instant)>>>,
}

impl Peers {
    pub fn new(budget: Arc<Budget>) -> Rc<Self> {
        let idle = RefCell::default();
        Rc::new(Self { budget, idle })
    }

    pub fn close_idle_links(&self) {
        self.idle.take();
    }

    fn take_idle(&self, address: &str) -> Option<(Outbound, Instant)> {
        self.idle.borrow_mut().get_mut(address)?.pop()
    }

    fn keep(&self, link: Link) {
        let mut idle = self.idle.borrow_mut();
        let links = idle.entry(link.address).or_default();
        if links.len() < IDLE_LINKS_MAX {
            links.push((link.connection, Instant::now()));
        }
    }
}

/// A connection to a target, on which no request is under way.
pub struct Link {
    address: String,
    connection: Outbound,
}

/// Why there is no link to an owner.
pub struct NoLink {
    pub error: S3Error,
    /// False if the cause may well lie with this target, such as a lack of memory.
    pub is_owner_away: bool,
}

/// The body of an owner's answer.
pub struct ReplyBody {
    incoming: Incoming,
    /// What has arrived, and has been put back.
    unread: Bytes,
    /// It is kept until the whole body has arrived.
    link: Option<Link>,
    /// Whether the owner closes the connection after this answer.
    is_last: bool,
    peers: Rc<Peers>,
    idle_timeout: Duration,
}

impl ReplyBody {
    /// How many bytes are still to come. A target always says that.
    pub fn remaining(&self) -> u64 {
        self.unread.len() as u64 + self.incoming.size_hint().lower()
    }

    /// The next bytes, at most so many, or `None` at the end. A call is safe to drop and to make again.
    pub async fn next(&mut self, bytes_max: usize) -> Result<Option<Bytes>> {
        while self.unread.is_empty() && !self.incoming.is_end_stream() {
            // An empty `Bytes` still pins the connection's read buffer, which could otherwise be reused.
            self.unread = Bytes::new();
            match timeout(self.idle_timeout, self.incoming.frame()).await {
                Ok(Some(Ok(frame))) => self.unread = frame.into_data().unwrap_or_default(),
                _ => return Code::ServiceUnavailable.fail("The answer of a shard's owner broke off"),
            }
        }
        if self.incoming.is_end_stream()
            && let Some(link) = self.link.take()
            && !self.is_last
        {
            self.peers.keep(link);
        }
        let bytes = self.unread.len().min(bytes_max);
        Ok((bytes > 0).then(|| self.unread.split_to(bytes)))
    }

    /// The next so many bytes, or fewer at the end.
    async fn take(&mut self, bytes: usize) -> Result<Vec<u8>> {
        let mut taken = Vec::new();
        while let Some(data) = self.next(bytes - taken.len()).await? {
            taken.extend_from_slice(&data);
        }
        Ok(taken)
    }
}

/// How one request reaches the shards.
#[derive(Clone, Copy)]
pub struct Neighbours<'a> {
    pub view: &'a View,
    pub peers: &'a Rc<Peers>,
    pub idle_timeout: Duration,
}

pub fn shard_is_down(shard: &str, cause: impl std::fmt::Display) -> S3Error {
    Code::ServiceUnavailable.because(format!("Shard {shard} is down: {cause}"))
}

impl<'a> Neighbours<'a> {
    /// The owner that takes a shard's requests.
    pub fn owner_of(self, shard: &str) -> Result<&'a Leased<OwnerRecord>> {
        match self.view.catalog.owners.get(shard) {
            None => Err(shard_is_down(shard, "it has no owner")),
            Some(owner) if owner.phase == Phase::Opening => {
                Err(shard_is_down(shard, format_args!("{} is opening it", owner.address)))
            }
            Some(owner) => Ok(owner),
        }
    }

    /// A link to a shard's owner. If this fails, nothing has been sent.
    pub async fn link_to(self, shard: &str, owner: &OwnerRecord) -> Result<Link, NoLink> {
        let address = owner.address.clone();
        while let Some((mut connection, idle_since)) = self.peers.take_idle(&address) {
            // The owner closes a connection that has been idle for its whole time-out.
            if idle_since.elapsed() < self.idle_timeout / 2 && connection.is_usable().await {
                return Ok(Link { address, connection });
            }
        }
        let dialling = self.view.cluster.dialler.dial(&address, &self.peers.budget);
        match Box::pin(dialling).await {
            Ok(connection) => Ok(Link { address, connection }),
            Err(cause) => Err(NoLink {
                is_owner_away: matches!(
                    cause.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::TimedOut | ErrorKind::HostUnreachable
                ),
                error: shard_is_down(shard, format_args!("{address} cannot be reached: {cause}")),
            }),
        }
    }

    /// The stamp for a request of this client's that so many targets have passed on before.
    pub fn stamp(self, shard: &str, owner: &Leased<OwnerRecord>, client: IpAddr, earlier_hops: u8) -> Stamp {
        Stamp {
            shard: shard.into(),
            revision: self.view.catalog.version.max(owner.written),
            hops: earlier_hops + 1,
            client,
        }
    }

    /// Sends a request about `bucket` under a stamp. If this fails, the owner may still be working on the request.
    pub async fn send(
        self,
        mut link: Link,
        stamp: &Stamp,
        bucket: &str,
        mut request: http::Request<OutboundBody>,
    ) -> Result<(Parts, ReplyBody)> {
        let stamped = Stamped {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            bucket,
        };
        let sealed = self.view.cluster.stamp_key.seal(stamp, &stamped, time::now_ms());
        request.headers_mut().insert(STAMP_HEADER, sealed);

        let address = &link.address;
        let lost = |cause: &dyn std::fmt::Display| shard_is_down(&stamp.shard, format_args!("{address} {cause}"));
        let response = match select(
            pin!(link.connection.send(request)),
            pin!(self.until_gone(address, bucket)),
        )
        .await
        {
            Either::Left((Ok(response), _)) => response,
            Either::Left((Err(cause), _)) => return Err(lost(&format_args!("has not answered: {cause}"))),
            Either::Right(_) => return Err(lost(&"has fallen silent")),
        };
        let (head, incoming) = response.into_parts();
        let body = ReplyBody {
            incoming,
            unread: Bytes::new(),
            link: Some(link),
            is_last: head.headers.get(CONNECTION).is_some_and(|value| value == "close"),
            peers: self.peers.clone(),
            idle_timeout: self.idle_timeout,
        };
        Ok((head, body))
    }

    /// Returns when a target's lease has ended, or when etcd has been unable to say so for too long.
    async fn until_gone(self, address: &str, bucket: &str) {
        let cluster = &self.view.cluster;
        let mut time_in_doubt = Duration::ZERO;
        loop {
            sleep(OWNER_CHECK_INTERVAL).await;
            let catalog = cluster.catalog();
            let is_cache = catalog.buckets.get(bucket).is_some_and(|record| record.is_cache);
            let doubt_max = if is_cache {
                self.idle_timeout
            } else {
                cluster.lease_time
            };
            if !catalog.targets.contains_key(address) || time_in_doubt >= doubt_max {
                return;
            }
            if !cluster.is_current(&catalog) {
                time_in_doubt += OWNER_CHECK_INTERVAL;
            }
        }
    }

    /// Makes a call, and returns its answer with whatever bytes follow that.
    pub async fn call<T: DeserializeOwned>(self, shard: &str, call: &Call) -> Result<(T, ReplyBody)> {
        let owner = self.owner_of(shard)?;
        let link = self.link_to(shard, owner).await.map_err(|no_link| no_link.error)?;
        let encoded = postcard::to_allocvec(call).expect("calls are plain values");
        let hash = hex::encode(Sha256::digest(&encoded));
        let request = http::Request::post(format!("{}?{}={hash}", calls::PATH, calls::HASH_PARAMETER))
            // An address, since no option `domain` takes that for a bucket.
            .header(HOST, "0.0.0.0")
            .body(OutboundBody::Right(Full::from(encoded)))
            .expect("the head is well-formed");
        let stamp = self.stamp(shard, owner, Ipv4Addr::LOCALHOST.into(), 0);
        let (head, mut body) = self
            .send(link, &stamp, kantele_token::discovery::BUCKET, request)
            .await?;

        let malformed = || Code::InternalError.because(format!("The answer of shard {shard} makes no sense"));
        if !head.status.is_success() {
            let refusal: Refusal = xml::parse(&body.take(ERROR_BYTES_MAX).await?).map_err(|_| malformed())?;
            return Err(refusal.into());
        }
        let announced = head.headers.get(calls::ANSWER_BYTES_HEADER);
        let bytes = announced.and_then(|text| text.to_str().ok()?.parse().ok());
        let bytes = bytes.filter(|&bytes| bytes <= calls::BYTES_MAX).ok_or_else(malformed)?;
        let _charge = self.peers.budget.charge_backlog(2 * bytes)?;
        let answer = postcard::from_bytes(&body.take(bytes).await?).map_err(|_| malformed())?;
        Ok((answer, body))
    }

    /// Makes a call whose answer has no bytes behind it.
    pub async fn ask<T: DeserializeOwned>(self, shard: &str, call: &Call) -> Result<T> {
        self.call(shard, call).await.map(|(answer, _)| answer)
    }
}

/// Runs `call` for each of the items, several at once, and yields the results as they come.
pub fn side_by_side<I, F: Future>(
    items: impl IntoIterator<Item = I>,
    call: impl FnMut(I) -> F,
) -> impl Stream<Item = F::Output> {
    stream::iter(items).map(call).buffer_unordered(CALLS_AT_ONCE)
}
