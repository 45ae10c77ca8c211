//! Running a call over the right link, and again over another while its cluster fails over.
//!
//! Invariants:
//! - With a server that is in no cluster, a call runs once, over the link to the endpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::directory::Directory;
use super::placement::Shard;
use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::transport::ServerLink;

/// How long after its first failure a call is still tried again. A failover takes half of that, and the mount.
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(200);
/// How many failovers one call follows. A failure counts as a new one if its try has run for a whole `time_max`.
const FAILOVERS_MAX: u32 = 3;

/// The failures of one call.
pub(super) struct Tries {
    time_max: Duration,
    /// When the failures of the latest failover began, and when the latest try did.
    failing: Option<(Instant, Instant)>,
    failovers: u32,
}

impl Tries {
    /// Pauses before the next try, or gives the error back if the time is up.
    pub(super) fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        control::check()?;
        let has_run_long = |try_began: Instant| try_began.elapsed() > self.time_max && self.failovers < FAILOVERS_MAX;
        let since = match self.failing.filter(|&(_, try_began)| !has_run_long(try_began)) {
            Some((since, _)) if since.elapsed() >= self.time_max => return Err(error),
            Some((since, _)) => {
                control::sleep(PAUSE)?;
                since
            }
            // A first failure is often only that of one target, and another serves the call at once.
            None => {
                self.failovers += 1;
                Instant::now()
            }
        };
        self.failing = Some((since, Instant::now()));
        Ok(())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failing.is_some()
    }
}

/// How a try has ended.
pub(super) enum Try<T> {
    Final(Result<T, Error>),
    WorthRepeating(Error),
}

impl Directory {
    pub(super) fn tries(&self) -> Tries {
        Tries {
            time_max: FAILOVER_TIME_MAX.min(self.home.config.timeout),
            failing: None,
            failovers: 0,
        }
    }

    /// Makes one try over a link, and learns from how it goes.
    pub(super) fn try_over<T>(
        &self,
        link: &ServerLink,
        bucket: &str,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Try<T> {
        let forwardings_before = link.http.forwardings();
        let outcome = work();
        let was_forwarded = link.http.forwardings() != forwardings_before;
        if was_forwarded {
            self.note_forwarding(bucket);
        }
        let may_pass = |error: &Error| match error {
            // The owner knows nothing of the memory that has been shared with another target.
            Error::Declined(_) => was_forwarded,
            _ => error.may_pass_in_cluster(),
        };
        match outcome {
            Err(error) if self.is_cluster() && may_pass(&error) && control::check().is_ok() => {
                self.note_failure(link, bucket, &error);
                Try::WorthRepeating(error)
            }
            outcome => Try::Final(outcome),
        }
    }

    pub(super) fn link_to_owner(&self, shard: &Shard) -> Option<Arc<ServerLink>> {
        self.link_to(shard.owner.as_deref()?)
    }

    /// Runs a call over the link that `choose` gives for each try.
    fn run<T>(
        &self,
        bucket: &str,
        choose: impl Fn() -> Arc<ServerLink>,
        mut work: impl FnMut(&ServerLink) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut tries = self.tries();
        loop {
            let chosen = self.is_cluster().then(&choose);
            let link = chosen.as_ref().unwrap_or(&self.home);
            match self.try_over(link, bucket, || work(link)) {
                Try::Final(outcome) => return outcome,
                Try::WorthRepeating(error) => tries.pause_after(error)?,
            }
        }
    }

    /// Runs a call that is about no key.
    pub fn on_any_target<T>(&self, work: impl FnMut(&ServerLink) -> Result<T, Error>) -> Result<T, Error> {
        self.run("", || self.live_entry(), work)
    }

    /// Runs a call about one key on the key's owner. Where that cannot be done, another target forwards it, or says why not.
    pub fn on_owner<T>(
        &self,
        bucket: &str,
        key: &str,
        work: impl FnMut(&ServerLink) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let to_owner = || {
            let placement = self.placement(bucket).ok()?;
            self.link_to_owner(&placement.shards[placement.home(bucket, key, &[])?])
        };
        self.run(bucket, || to_owner().unwrap_or_else(|| self.entry()), work)
    }
}
