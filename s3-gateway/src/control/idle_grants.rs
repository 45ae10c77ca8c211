//! Warning of grants on buckets that do not exist. Such a grant may be meant for a later bucket, but is often mistyped.

use kantele_runtime::Device;

use super::error::Error;
use super::gateway::Gateway;
use super::open_store::{OpenStore, StoreStatus};
use crate::protocol::auth::Grant;

/// How many such grants the store's status names.
const WARNINGS_MAX: usize = 16;

impl<D: Device> Gateway<D> {
    /// A warning, if the grant's bucket is known not to exist.
    pub(super) fn warning_about(&self, grant: &Grant) -> Option<String> {
        let Grant { bucket, user, .. } = grant;
        let is_missing = match &self.member {
            Some(member) => !member.cluster.catalog().buckets.contains_key(bucket),
            None => self
                .store()
                .and_then(OpenStore::store)
                .ok()?
                .snapshot()
                .bucket(bucket)
                .is_none(),
        };
        is_missing.then(|| format!("user {user:?} has a grant on bucket {bucket:?}, which does not exist"))
    }

    /// The store's status, with those warnings too. It looks at every grant, so health and metrics do without it.
    pub fn store_status_with_grants(&self, shard: Option<&str>) -> Result<StoreStatus, Error> {
        let mut status = self.store_status(shard)?;
        let grants = self.state.settings().users.grants();
        let warnings = grants.iter().filter_map(|grant| self.warning_about(grant));
        status.warnings.extend(warnings.take(WARNINGS_MAX));
        Ok(status)
    }
}
