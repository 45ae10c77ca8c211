//! The phase with the largest single changes: those of uploads with 10,000 parts.

use kantele_runtime::yield_now;
use kantele_store::Part;

use crate::bench::{Bench, DESCRIPTION, Result};
use crate::polls;

/// The uploads in the bucket that is deleted. They have 500,000 parts in all.
const ABANDONED_UPLOADS: usize = 50;

/// Works on a new store. A checkpoint comes before each change, so that none is running beside that change.
pub fn run(path: &str) -> Result {
    let bench = Bench::open(path)?;
    bench.create_bucket()?;
    complete_and_delete(&bench)?;

    let upload = bench.full_upload("aborted")?;
    bench.checkpoint()?;
    let abort = || bench.request(async move |store| store.abort_upload(&upload).await);
    polls::report("in aborting 10,000 parts", abort)?;

    for _ in 0..ABANDONED_UPLOADS {
        bench.full_upload("abandoned")?;
    }
    bench.checkpoint()?;
    let bucket = bench.bucket()?;
    let delete = || bench.request(async move |store| store.delete_bucket(&bucket).await);
    polls::report("in deleting a bucket with 500,000 parts", delete)?;

    bench.close();
    polls::report("in replaying that deletion", || Bench::open(path))?.close();
    Ok(())
}

fn complete_and_delete(bench: &Bench) -> Result {
    let free_bytes = bench.store.status().free_bytes;
    let upload = bench.full_upload("joined")?;
    bench.checkpoint()?;
    let parts: Vec<Part> = bench.store.snapshot().parts(&upload, 0).collect();
    let complete = || {
        bench.request(async move |store| {
            store.complete_upload(&upload, &parts, DESCRIPTION, None).await?;
            // The list is the caller's, so freeing it is not timed.
            Ok(parts)
        })
    };
    polls::report("in completing 10,000 parts", complete)?;

    let bucket = bench.bucket()?;
    let delete = || {
        bench.request(async move |store| {
            store.delete_object(&bucket, "joined", None).await?;
            // The object's extents are freed after the answer.
            while store.status().free_bytes < free_bytes {
                yield_now().await;
            }
            Ok(())
        })
    };
    polls::report("in deleting an object of 10,000 parts", delete)
}
