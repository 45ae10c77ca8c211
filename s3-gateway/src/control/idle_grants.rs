//! Warning of grants on buckets that do not exist. Such a grant may be meant for a later bucket, but is often mistyped.

use kantele_runtime::Device;

use super::error::Error;
use super::gateway::Gateway;
use super::open_store::StoreStatus;
use crate::protocol::auth::Grant;

/// How many such grants the store's status names.
const WARNINGS_MAX: usize = 16;

impl<D: Device> Gateway<D> {
    /// A warning, if a store is open and does not have the grant's bucket.
    pub(super) fn warning_about(&self, grant: &Grant) -> Option<String> {
        let store = self.store().and_then(|open| open.store()).ok()?;
        let Grant { bucket, user, .. } = grant;
        let is_missing = store.snapshot().bucket(bucket).is_none();
        is_missing.then(|| format!("user {user:?} has a grant on bucket {bucket:?}, which does not exist"))
    }

    /// The store's status, with those warnings too. It looks at every grant, so health and metrics do without it.
    pub fn store_status_with_grants(&self) -> Result<StoreStatus, Error> {
        let mut status = self.store_status()?;
        let grants = self.state.settings().users.grants();
        let warnings = grants.iter().filter_map(|grant| self.warning_about(grant));
        status.warnings.extend(warnings.take(WARNINGS_MAX));
        Ok(status)
    }
}
