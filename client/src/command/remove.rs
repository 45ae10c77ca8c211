//! `rm` and `rb`.

use anyhow::{Context, ensure};
use kantele_client::s3::Client;

use crate::job::{self, Delete, JobOptions, Queue, Sources};
use crate::options::ServerOptions;
use crate::place::Object;
use crate::tree::{self, Filter, Found};

#[derive(clap::Args)]
pub struct RemoveArguments {
    /// s3://BUCKET/KEY, or with -r s3://BUCKET/PREFIX
    #[arg(required = true, value_name = "OBJECT")]
    objects: Vec<String>,
    /// Delete all that is under PREFIX/
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    job: JobOptions,
}

#[derive(clap::Args)]
pub struct RemoveBucketArguments {
    /// As s3://BUCKET
    bucket: String,
    /// Delete its objects first
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    job: JobOptions,
}

pub fn remove_objects(arguments: &RemoveArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let mut objects = Vec::new();
    for text in &arguments.objects {
        // A local path must never be taken for a bucket.
        ensure!(text.starts_with("s3://"), "{text:?} is not s3://BUCKET/KEY");
        let object = Object::parse(text);
        if !arguments.recursive {
            object.require_key()?;
        }
        objects.push(object);
    }
    let client = server.plain_client()?;
    job::run(&client, &arguments.job, Sources::default(), |queue| {
        for object in objects {
            let own_name = object.key.rsplit('/').next().unwrap_or_default();
            if arguments.recursive {
                plan_folder(&client, queue, &object.child(""), &arguments.filter)?;
            } else if arguments.filter.allows(own_name) {
                queue.delete(Delete { object, bytes: 0 })?;
            }
        }
        Ok(())
    })
}

fn plan_folder(client: &Client, queue: &mut Queue<'_>, folder: &Object, filter: &Filter) -> anyhow::Result<()> {
    for entry in tree::objects(client, folder) {
        let entry = entry?;
        if let Found::Data { stamp, .. } = entry.found
            && filter.allows(&entry.name)
        {
            queue.delete(Delete {
                object: folder.child(&entry.name),
                bytes: stamp.bytes,
            })?;
        }
    }
    Ok(())
}

pub fn remove_bucket(arguments: &RemoveBucketArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let bucket = Object::parse(&arguments.bucket);
    ensure!(
        bucket.key.is_empty(),
        "{bucket} is more than a bucket; delete objects with rm"
    );
    let client = server.plain_client()?;
    if arguments.force {
        let plan = |queue: &mut Queue<'_>| plan_folder(&client, queue, &bucket, &Filter::default());
        job::run(&client, &arguments.job, Sources::default(), plan)?;
    }
    if !arguments.job.output.dry_run {
        let removed = client.delete_bucket(&bucket.bucket);
        removed.with_context(|| format!("cannot remove {bucket}"))?;
    }
    Ok(arguments.job.output.tell("remove_bucket", &bucket)?)
}
