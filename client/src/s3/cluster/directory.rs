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
use crate::s3::transport::ServerLink;

/// How long a placement or the list of targets is used. A shard that is added to a cache shows only in a new one.
const LIFETIME: Duration = Duration::from_secs(5);
/// How soon a placement in doubt is fetched anew. Where all requests are forwarded, each of them raises a doubt.
const DOUBT_DELAY: Duration = Duration::from_millis(100);
/// How long a target that has not answered is left alone. Its requests go through another meanwhile.
const SHUN_TIME: Duration = Duration::from_secs(5);
/// How long one target may take over a question about the cluster, or over the opening of a link.
const QUESTION_TIME_MAX: Duration = Duration::from_secs(3);
/// A request that waits has the list of targets fetched anew if it is older than this.
const WATCH_LIFETIME: Duration = Duration::from_secs(1);
/// How many targets are asked one question before it is given up.
const TARGETS_ASKED_MAX: usize = 4;
/// With more buckets than this, their placements are forgotten.
const BUCKETS_MAX: usize = 4096;

#[derive(Default)]
struct Known {
    targets: Vec<String>,
    /// When `targets` was last asked for, whether or not an answer came.
    targets_asked: Option<Instant>,
    /// The target that takes what the endpoint would, while that does not answer.
    stand_in: Option<Arc<ServerLink>>,
    links: HashMap<String, Arc<ServerLink>>,
    /// When each target has last failed to answer.
    failures: HashMap<String, Instant>,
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
        self.home.http.cluster().is_some()
    }

    /// The target for requests that have no owner to go to.
    pub(super) fn entry(&self) -> Arc<ServerLink> {
        self.known().stand_in.as_ref().unwrap_or(&self.home).clone()
    }

    /// The link to a target, unless that cannot be had for now.
    pub(super) fn link_to(&self, address: &str) -> Option<Arc<ServerLink>> {
        let known = self.known();
        if known
            .failures
            .get(address)
            .is_some_and(|failed| failed.elapsed() < SHUN_TIME)
        {
            return None;
        }
        if let Some(link) = known.links.get(address) {
            return Some(link.clone());
        }
        drop(known);
        self.open_link(address)
    }

    fn open_link(&self, address: &str) -> Option<Arc<ServerLink>> {
        let has_tls = |url: &str| url.trim().to_ascii_lowercase().starts_with("https:");
        if has_tls(&self.home.config.endpoint) && !has_tls(address) {
            return None;
        }
        let directory = self.this.clone();
        let own_address = address.to_owned();
        let is_gone = Arc::new(move || {
            directory
                .upgrade()
                .is_some_and(|directory| directory.is_gone(&own_address))
        });
        let opened = control::within(QUESTION_TIME_MAX, || self.home.open_sibling(address, is_gone));

        let mut known = self.known();
        let Ok(mut link) = opened else {
            known.failures.insert(address.into(), Instant::now());
            return None;
        };
        for other in known.links.values().chain([&self.home]) {
            link.share_adapter_of(other);
        }
        Some(known.links.entry(address.into()).or_insert(Arc::new(link)).clone())
    }

    /// Whether the cluster has given a target up. A request that waits for that target asks this.
    fn is_gone(&self, address: &str) -> bool {
        if let Ok(_watching) = self.watching.try_lock() {
            self.refresh_targets(WATCH_LIFETIME, Some(address));
        }
        !self.known().targets.iter().any(|live| live == address)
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
        let others = others
            .iter()
            .filter(|address| is_asked(address))
            .filter_map(|address| self.link_to(address));
        let links = [entry.clone()]
            .into_iter()
            .chain(others)
            .take(TARGETS_ASKED_MAX)
            .chain(home);

        let mut failure = None;
        for link in links.filter(|link| is_asked(&link.config.endpoint)) {
            let answer = control::within(QUESTION_TIME_MAX, || Placement::fetch(&link.http, bucket));
            control::check()?;
            match answer {
                Err(error) if error.may_pass_in_cluster() => failure = Some(error),
                answer => return answer.inspect(|placement| self.note_answer(link, placement)),
            }
        }
        Err(failure.unwrap_or(Error::TimedOut))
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

    /// Has a bucket's placement fetched anew soon.
    pub(super) fn doubt(&self, bucket: &str) {
        if let Some((_, due)) = self.known().placements.get_mut(bucket) {
            *due = (*due).min(Instant::now() + DOUBT_DELAY);
        }
    }

    /// Takes note of a request that has failed in a way which may pass.
    pub(super) fn note_failure(&self, link: &ServerLink, error: &Error) {
        let mut known = self.known();
        known.targets_asked = None;
        if matches!(error, Error::Unanswered { .. }) {
            known.failures.insert(link.config.endpoint.clone(), Instant::now());
        }
    }
}
