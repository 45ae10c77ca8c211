//! The task that copies one file or object.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use kantele_client::s3::Client;

use crate::job::{Download, LocalFile, Queue, ServerCopy, Step, Upload};
use crate::place::{Object, Place};
use crate::tree::Stamp;

pub const NO_S3: &str = "one side must be s3://BUCKET/KEY, or for cp gusli://ID";
pub const SAME_PLACE: &str = "the source and the destination are the same";

/// Queues a copy to exactly this destination. A source that cannot be copied is reported, and the job goes on.
pub fn plan(client: &Client, queue: &mut Queue<'_>, source: &Place, destination: &Place) -> anyhow::Result<()> {
    let (operation, reason) = match (source, destination) {
        (Place::File(path), Place::Object(object)) => match upload_of(path, object) {
            Ok(task) => return queue.upload(task),
            Err(reason) => ("upload", reason),
        },
        (Place::Object(from), Place::Object(to)) => match copy_of(client, from, to) {
            Ok(task) => return queue.copy(task),
            Err(reason) => ("copy", reason),
        },
        (Place::Object(object), Place::File(path)) => {
            let object = object.clone();
            let file = LocalFile::Named(path.clone());
            return queue.download(Download { object, file });
        }
        _ => bail!(NO_S3),
    };
    queue.refuse(Step::copy(operation, source, destination, 0), reason);
    Ok(())
}

fn upload_of(path: &Path, object: &Object) -> anyhow::Result<Upload> {
    let file = path.metadata().context("cannot read it")?;
    ensure!(!file.is_dir(), "it is a folder; add -r");
    Ok(Upload {
        path: path.into(),
        object: object.clone(),
        stamp: file.is_file().then(|| Stamp::of(&file)),
    })
}

fn copy_of(client: &Client, from: &Object, to: &Object) -> anyhow::Result<ServerCopy> {
    ensure!(from != to, SAME_PLACE);
    let source = client.head(&from.bucket, &from.key)?;
    Ok(ServerCopy {
        from: from.clone(),
        to: to.clone(),
        bytes: source.object_bytes,
        etag: source.etag,
    })
}
