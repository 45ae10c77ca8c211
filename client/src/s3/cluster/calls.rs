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

/// The failures of one call.
pub(super) struct Tries {
    time_max: Duration,
    first_failure: Option<Instant>,
}

impl Tries {
    /// Pauses before the next try, or gives the error back if the time is up.
    pub(super) fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        control::check()?;
        // The first failure is often only that of one target, and another serves the call at once.
        match self.first_failure {
            None => self.first_failure = Some(Instant::now()),
            Some(first) if first.elapsed() < self.time_max => control::sleep(PAUSE)?,
            Some(_) => return Err(error),
        }
        Ok(())
    }
}

impl Directory {
    pub(super) fn tries(&self) -> Tries {
        Tries {
            time_max: FAILOVER_TIME_MAX.min(self.home.config.timeout),
            first_failure: None,
        }
    }

    /// Looks at how a try has gone, and returns whether another is worth making.
    pub(super) fn is_worth_repeating<T>(&self, link: &ServerLink, bucket: &str, outcome: &Result<T, Error>) -> bool {
        if !self.is_cluster() {
            return false;
        }
        let was_forwarded = link.http.take_forwarding();
        let may_pass = match outcome {
            Ok(_) => false,
            // The owner knows nothing of the memory that has been shared with another target.
            Err(Error::Declined(_)) => was_forwarded,
            Err(error) => error.may_pass_in_cluster(),
        };
        if was_forwarded || may_pass {
            self.doubt(bucket);
        }
        if let (true, Err(error)) = (may_pass, outcome) {
            self.note_failure(link, error);
        }
        may_pass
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
            let outcome = work(link);
            match (self.is_worth_repeating(link, bucket, &outcome), outcome) {
                (true, Err(error)) => tries.pause_after(error)?,
                (_, outcome) => return outcome,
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
