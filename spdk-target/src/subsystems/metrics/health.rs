//! The verdict at `/health`. `docs/monitoring.md` lists the reasons for which it fails.

use anyhow::bail;
use futures_util::FutureExt;

use crate::subsystems::front_end::inspect;
use crate::subsystems::s3::S3;
use crate::vitals::Vitals;

/// Fails with a line for each thing that is wrong. Otherwise returns the warnings, if there are any.
pub async fn check() -> anyhow::Result<Vec<String>> {
    let mut complaints: Vec<String> = Vitals::all().iter().filter_map(|vitals| vitals.complaint()).collect();
    if complaints.is_empty() {
        return check_store().await;
    }
    // Sick bdevs are named even while a management call is waiting for one of them, so the store is not waited for.
    if let Some(Err(cause)) = check_store().now_or_never() {
        complaints.push(format!("{cause:#}"));
    }
    bail!(complaints.join("\n"))
}

/// Waits for any management call of S3 that is running.
async fn check_store() -> anyhow::Result<Vec<String>> {
    inspect(async |s3: &S3| s3.health()).await?
}
