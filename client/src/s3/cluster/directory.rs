//! What a client knows of its cluster: the live targets, its links to them, and the placement of its buckets.
//!
//! Invariants:
//! - The lock on what is known is never held while a target is waited for.
//! - A client whose endpoint has TLS talks to no target without it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::placement::Placement;
use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::http::IsGone;
use crate::s3::transport::ServerLink;

/// How long a placement or the list of targets is used. A shard that is added to a cache shows only in a new one.
const LIFETIME: Duration = Duration::from_secs(5);
/// How soon a placement in doubt is fetched anew. Where all requests are forwarded, each of them raises a doubt.
const DOUBT_DELAY: Duration = Duration::from_millis(100);
/// How long a target that has not answered is left alone. Its requests go through another meanwhile.
const SHUN_TIME: Duration = Duration::from_secs(5);
/// That time doubles so often for a target that has never answered, as behind a firewall.
const SHUN_DOUBLINGS_MAX: u32 = 7;
/// How long one target may take over a question about the cluster, or over the opening of a link.
const QUESTION_TIME_MAX: Duration = Duration::from_secs(3);
/// A request that waits has the list of targets fetched anew if it is older than this.
const WATCH_LIFETIME: Duration = Duration::from_secs(1);
/// How many more targets are asked a question that the first has not answered.
const OTHERS_ASKED_MAX: usize = 3;
/// With more buckets than this, their placements are forgotten.
const BUCKETS_MAX: usize = 4096;

/// What a client has of one target.
#[derive(Default)]
struct Peer {
    link: Option<Arc<ServerLink>>,
    /// Held while the link is opened, so that the threads that need it share one.
    opening: Arc<Mutex<()>>,
    failed_openings: u32,
    shunned_until: Option<Instant>,
}

impl Peer {
    fn is_shunned(&self) -> bool {
        self.shunned_until.is_some_and(|until| Instant::now() < until)
    }
}

#[derive(Default)]
struct Known {
    targets: Vec<String>,
    /// When `targets` was last asked for, whether or not an answer came.
    targets_asked: Option<Instant>,
    /// The target that takes what the endpoint would, while that does not answer.
    stand_in: Option<Arc<ServerLink>>,
    /// By the targets' addresses.
    peers: HashMap<String, Peer>,
    /// Each with the time at which it is to be fetched anew.
    placements: HashMap<String, (Arc<Placement>, Instant)>,
}

pub struct Directory {
    /// The link to the client's endpoint.
    pub home: Arc<ServerLink>,
    known: Mutex<Known>,
    /// Held while a waiting request fetches the targets, so that others do not, nor that fetch itself.
    watching: Mutex<()>,
    this: Weak<Self>,
}

impl Directory {
    pub fn new(home: Arc<ServerLink>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            home,
            known: Mutex::default(),
            watching: Mutex::default(),
            this: this.clone(),
        })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap()
    }

    pub(super) fn is_cluster(&self) -> bool {
        let is_cluster = self.home.http.cluster().is_some();
        if is_cluster {
            self.home.http.watch_with(|| self.watch(None));
        }
        is_cluster
    }

    /// The target for requests that have no owner to go to.
    pub(super) fn entry(&self) -> Arc<ServerLink> {
        self.known().stand_in.as_ref().unwrap_or(&self.home).clone()
    }

    /// The link to a target, unless that cannot be had for now.
    pub(super) fn link_to(&self, address: &str) -> Option<Arc<ServerLink>> {
        match self.known().peers.get(address) {
            Some(peer) if peer.is_shunned() => return None,
            Some(Peer { link: Some(link), .. }) => return Some(link.clone()),
            _ => {}
        }
        let has_tls = |url: &str| url.trim().to_ascii_lowercase().starts_with("https:");
        if has_tls(&self.home.config.endpoint) && !has_tls(address) {
            return None;
        }
        self.open_link(address)
    }

    fn open_link(&self, address: &str) -> Option<Arc<ServerLink>> {
        let opening = self.known().peers.entry(address.into()).or_default().opening.clone();
        // An opening can wait for a watch that asks a third target, so the wait for its turn has a limit too.
        let _opening = control::within(QUESTION_TIME_MAX, || control::lock(&opening)).ok()?;
        match &self.known().peers[address] {
            peer if peer.is_shunned() => return None,
            Peer { link: Some(link), .. } => return Some(link.clone()),
            _ => {}
        }
        let watch = self.watch(Some(address.into()));
        let opened = control::within(QUESTION_TIME_MAX, || self.home.open_sibling(address, watch));
        // A caller that gives up says nothing about the target.
        control::check().ok()?;

        let mut known = self.known();
        let link = opened.ok().map(|mut link| {
            let others = known.peers.values().filter_map(|peer| peer.link.as_ref());
            others
                .chain([&self.home])
                .for_each(|other| link.share_adapter_of(other));
            Arc::new(link)
        });
        let peer = known.peers.get_mut(address).expect("no peer is ever removed");
        if link.is_none() {
            peer.shunned_until = Some(Instant::now() + SHUN_TIME * (1 << peer.failed_openings));
            peer.failed_openings = SHUN_DOUBLINGS_MAX.min(peer.failed_openings + 1);
        }
        peer.link.clone_from(&link);
        link
    }

    /// What the requests that wait for a target ask. Without an address, the target is the endpoint.
    fn watch(&self, address: Option<String>) -> IsGone {
        let directory = self.this.clone();
        Arc::new(move || {
            directory
                .upgrade()
                .is_some_and(|directory| directory.is_gone(address.as_deref()))
        })
    }

    /// Whether the cluster has given a target up, or for the endpoint, whether another answers in its place.
    fn is_gone(&self, address: Option<&str>) -> bool {
        if let Ok(_watching) = self.watching.try_lock() {
            self.refresh_targets(WATCH_LIFETIME, address);
        }
        let known = self.known();
        match address {
            Some(address) => !known.targets.iter().any(|live| live == address),
            None => known.stand_in.is_some(),
        }
    }

    /// Fetches the list of targets, unless that has been tried within `lifetime`.
    fn refresh_targets(&self, lifetime: Duration, spared: Option<&str>) {
        let mut known = self.known();
        if known.targets_asked.is_some_and(|asked| asked.elapsed() < lifetime) {
            return;
        }
        known.targets_asked = Some(Instant::now());
        drop(known);
        // Without an answer, the old list is the best there is.
        let _ = self.ask(None, spared);
    }

    /// As [`Self::entry`], and it has answered lately.
    pub(super) fn live_entry(&self) -> Arc<ServerLink> {
        self.refresh_targets(LIFETIME, None);
        self.entry()
    }

    /// Asks the entry, and then other targets until one can answer. The target with the address `spared` is not asked.
    fn ask(&self, bucket: Option<&str>, spared: Option<&str>) -> Result<Placement, Error> {
        let entry = self.entry();
        let mut others = self.known().targets.clone();
        others.retain(|address| *address != entry.config.endpoint);
        fastrand::shuffle(&mut others);
        let home = Some(self.home.clone()).filter(|home| !Arc::ptr_eq(home, &entry));
        let is_asked = |address: &str| Some(address) != spared;
        let others = others.iter().filter(|address| is_asked(address)).take(OTHERS_ASKED_MAX);
        let others = others.filter_map(|address| self.link_to(address));
        let links = [entry.clone()].into_iter().chain(others).chain(home);

        let mut failure = None;
        for link in links.filter(|link| is_asked(&link.config.endpoint)) {
            let answer = control::within(QUESTION_TIME_MAX, || Placement::fetch(&link.http, bucket));
            control::check()?;
            match answer {
                Err(error) if error.may_pass_in_cluster() || matches!(error, Error::TimedOut) => failure = Some(error),
                answer => return answer.inspect(|placement| self.note_answer(link, placement)),
            }
        }
        Err(failure
            .filter(Error::may_pass_in_cluster)
            .unwrap_or_else(|| Error::Unanswered {
                endpoint: entry.config.endpoint.clone(),
                cause: "no target of its cluster says where the keys are".into(),
            }))
    }

    fn note_answer(&self, link: Arc<ServerLink>, placement: &Placement) {
        let mut known = self.known();
        known.targets.clone_from(&placement.targets);
        known.targets_asked = Some(Instant::now());
        known.stand_in = Some(link).filter(|link| !Arc::ptr_eq(link, &self.home));
    }

    /// Where a bucket's keys are. While no target can say, it is where they were.
    pub(super) fn placement(&self, bucket: &str) -> Result<Arc<Placement>, Error> {
        let now = Instant::now();
        let mut known = self.known();
        let mut last = None;
        if let Some((placement, due)) = known.placements.get_mut(bucket) {
            if now < *due {
                return Ok(placement.clone());
            }
            // Other threads go on with the old one meanwhile.
            *due = now + LIFETIME;
            last = Some(placement.clone());
        }
        drop(known);

        let fetched = self.ask(Some(bucket), None).map(Arc::new);
        control::check()?;
        let mut known = self.known();
        match (fetched, last) {
            (Ok(placement), _) => {
                if known.placements.len() >= BUCKETS_MAX {
                    known.placements.clear();
                }
                known
                    .placements
                    .insert(bucket.into(), (placement.clone(), now + LIFETIME));
                Ok(placement)
            }
            (Err(error), Some(last)) if error.may_pass_in_cluster() => Ok(last),
            (Err(error), _) => {
                known.placements.remove(bucket);
                Err(error)
            }
        }
    }

    fn doubt(known: &mut Known, bucket: &str, delay: Duration) {
        if let Some((_, due)) = known.placements.get_mut(bucket) {
            *due = (*due).min(Instant::now() + delay);
        }
    }

    /// Takes note of a request that has not gone straight to its owner.
    pub(super) fn note_forwarding(&self, bucket: &str) {
        Self::doubt(&mut self.known(), bucket, DOUBT_DELAY);
    }

    /// Takes note of a request that has failed in a way which may pass.
    pub(super) fn note_failure(&self, link: &ServerLink, bucket: &str, error: &Error) {
        let mut known = self.known();
        Self::doubt(&mut known, bucket, Duration::ZERO);
        known.targets_asked = None;
        if let Error::Unanswered { .. } = error
            && let Some(peer) = known.peers.get_mut(&link.config.endpoint)
        {
            peer.shunned_until = Some(Instant::now() + SHUN_TIME);
        }
    }
}
