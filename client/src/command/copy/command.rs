//! The arguments of `cp` and `mv`, and which kind of copy they ask for.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use kantele_client::s3::Client;

use super::export::ExportOptions;
use super::folders::{FolderOptions, Folders};
use super::pipe::PipeCopy;
use super::places::{Places, is_export, is_stream};
use super::single;
use crate::interruption::{self, CANCELLATION};
use crate::job::{self, JobOptions, Queue, Report, Sources, Step};
use crate::options::{self, S3Options, ServerOptions};
use crate::place::Place;
use crate::terminal;

#[derive(clap::Args)]
pub struct TransferArguments {
    /// A file or s3://BUCKET/KEY; with -r, a folder or a prefix. For cp also gusli://ID, or - for standard input
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// The same. Into a folder or s3://BUCKET/PREFIX/, a file goes under its own name, as does each of several sources
    destination: PathBuf,
    /// Take all that is in a folder, or under a prefix
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    folders: FolderOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    s3: S3Options,
}

#[derive(clap::Args)]
pub struct CopyArguments {
    #[command(flatten)]
    transfer: TransferArguments,
    /// `aws s3` needs this for a large stream. Here the parts grow by themselves.
    #[arg(long, hide = true, value_parser = options::parse_size)]
    expected_size: Option<usize>,
    #[command(flatten)]
    export: ExportOptions,
}

impl TransferArguments {
    fn places(&self) -> anyhow::Result<Places> {
        Places::parse(&self.sources, &self.destination, self.recursive)
    }
}

pub fn run_copy(arguments: &CopyArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let CopyArguments { transfer, export, .. } = arguments;
    let places = transfer.places()?;
    ensure!(
        export.offset == 0 || places.any(is_export),
        "--offset is only for a Gusli export"
    );
    ensure!(
        export.length.is_none() || places.sources.iter().any(is_export),
        "--length is only for a copy from a Gusli export"
    );
    if places.any(is_export) {
        copy_with_export(transfer, export, &places)
    } else if places.any(is_stream) {
        ensure!(!transfer.recursive, "-r cannot be used with a pipe");
        copy_with_pipe(transfer, server, &places)
    } else {
        run_job(transfer, server, &places, false)
    }
}

pub fn run_move(arguments: &TransferArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let places = arguments.places()?;
    ensure!(
        !places.any(is_export) && !places.any(is_stream),
        "mv takes no pipe and no Gusli export; use cp"
    );
    run_job(arguments, server, &places, true)
}

fn run_job(
    arguments: &TransferArguments,
    server: &ServerOptions,
    places: &Places,
    is_move: bool,
) -> anyhow::Result<()> {
    places.require_independence()?;
    let client = arguments.s3.client(server)?;
    if is_move {
        require_lasting(&client, &places.destination)?;
    }
    let sources = Sources {
        is_one_file: !places.has_several_sources() && !arguments.recursive,
        are_removed: is_move,
    };
    job::run(&client, &arguments.job, sources, |queue| {
        for source in &places.sources {
            plan_source(arguments, &client, places, source, queue)?;
        }
        Ok(())
    })
}

/// Refuses a destination in which the only copy of a file would not be safe.
fn require_lasting(client: &Client, destination: &Place) -> anyhow::Result<()> {
    match destination {
        // If the bucket cannot be asked, the copies fail with a better message, or the server has no caches.
        Place::Object(object) if client.is_cache(&object.bucket).unwrap_or(false) => {
            bail!(
                "bucket {:?} is a cache, which may evict what is moved there; use cp",
                object.bucket
            )
        }
        Place::File(path) if path.exists() && !path.is_file() && !path.is_dir() => {
            bail!("{path:?} is a device; use cp")
        }
        _ => Ok(()),
    }
}

fn plan_source(
    arguments: &TransferArguments,
    client: &Client,
    places: &Places,
    source: &Place,
    queue: &mut Queue<'_>,
) -> anyhow::Result<()> {
    let may_be_folder = source.is_folder() || matches!(source, Place::Object(_));
    if arguments.recursive && may_be_folder {
        let folders = Folders::new(
            client,
            &arguments.folders,
            source,
            &places.destination_of_folder(source)?,
        )?;
        let mut is_folder = source.is_folder();
        for entry in folders.sources(queue.removes_sources()) {
            CANCELLATION.check()?;
            let entry = entry?;
            is_folder = true;
            if folders.takes(&entry) {
                folders.copy(queue, entry)?;
            }
        }
        // A key with nothing under it may be an object's.
        if is_folder {
            return Ok(());
        }
    }
    if source
        .own_name()
        .is_ok_and(|name| !arguments.folders.filter.allows(name))
    {
        return Ok(());
    }
    single::plan(client, queue, source, &places.destination_of_file(source)?)
}

/// Runs a copy that is no job, or in a dry run only prints it.
fn report_copy(report: &Report, step: Step, copy: impl FnOnce() -> anyhow::Result<u64>) -> anyhow::Result<()> {
    let bytes = if report.is_dry_run() { 0 } else { copy()? };
    report.ended([(Step { bytes, ..step }, Ok(()))]);
    Ok(())
}

fn copy_with_export(arguments: &TransferArguments, export: &ExportOptions, places: &Places) -> anyhow::Result<()> {
    let report = Report::new(arguments.job.output.clone(), Sources::ONE_FILE);
    let step = Step::copy("copy", &places.sources[0], &places.destination, 0);
    match (&places.sources[..], &places.destination) {
        ([Place::File(path)], Place::Export { id }) => {
            report_copy(&report, step, || export.write(path, id, &report.bar))?
        }
        ([Place::Export { id }], destination @ Place::File(path)) => {
            let path = if destination.is_folder() {
                path.join(id)
            } else {
                path.clone()
            };
            report_copy(&report, step, || export.read(id, &path, &report.bar))?;
        }
        _ => bail!("a Gusli export is copied to or from one file"),
    }
    report.finish("gusli")
}

fn copy_with_pipe(arguments: &TransferArguments, server: &ServerOptions, places: &Places) -> anyhow::Result<()> {
    let mut output = arguments.job.output.clone();
    if is_stream(&places.destination) && !output.dry_run {
        output.silence();
    }
    let report = Report::new(output, Sources::ONE_FILE);
    report.show_only_bytes();
    let client = arguments.s3.client(server)?;
    let copy = PipeCopy {
        client: &client,
        report: &report,
        part_bytes: arguments.s3.block,
    };
    interruption::with_clean_up(|| match (&places.sources[..], &places.destination) {
        ([source], Place::Object(object)) => {
            ensure!(!object.is_folder(), "a pipe has no name, so give a whole key");
            let step = Step::copy("upload", source, object, 0);
            report_copy(&report, step, || copy.upload(open_input(source)?, object))
        }
        (sources, destination) if is_stream(destination) => download_to_pipe(&copy, sources, destination),
        _ => bail!("a pipe is copied to one object, or from objects"),
    })?;
    report.finish(client.transport().name())
}

fn open_input(source: &Place) -> anyhow::Result<Box<dyn Read + Send>> {
    Ok(match source {
        Place::File(path) => Box::new(File::open(path).with_context(|| format!("cannot read {path:?}"))?),
        _ => Box::new(std::io::stdin()),
    })
}

/// Writes the objects one after the other.
fn download_to_pipe(copy: &PipeCopy<'_>, sources: &[Place], destination: &Place) -> anyhow::Result<()> {
    let mut named_pipe = match destination {
        Place::File(path) if !copy.report.is_dry_run() => Some(File::options().write(true).open(path)?),
        _ => None,
    };
    let mut write = |data: &[u8]| match &mut named_pipe {
        Some(pipe) => pipe.write_all(data),
        None => terminal::print(data),
    };
    for source in sources {
        let Place::Object(object) = source else {
            bail!("only objects are copied to a pipe");
        };
        let step = Step::copy("download", object, destination, 0);
        report_copy(copy.report, step, || {
            copy.download(object, &mut write).context(object.to_string())
        })?;
    }
    Ok(())
}
