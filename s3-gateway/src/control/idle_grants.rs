//! Warning of grants on buckets that do not exist. Such a grant may be meant for a later bucket, but is often mistyped.

use kantele_runtime::Device;

use super::gateway::Gateway;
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

    pub(super) fn warnings_about_grants(&self) -> Vec<String> {
        let grants = self.state.settings().users.grants();
        let warnings = grants.iter().filter_map(|grant| self.warning_about(grant));
        warnings.take(WARNINGS_MAX).collect()
    }
}
