//! `cp`.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use kantele_client::gusli::{Device, Request};
use kantele_client::s3::{Client, Report};

use crate::options;

const GUSLI_BLOCK_BYTES: usize = 1 << 20;
const GUSLI_DEPTH: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file, s3://BUCKET/KEY or gusli://ID
    source: PathBuf,
    /// The same, or a folder, or s3://BUCKET/PREFIX/. One of the two is on this machine's file system
    target: PathBuf,
    /// Where on the export to begin
    #[arg(long, value_parser = options::size, default_value = "0")]
    offset: usize,
    /// How much to copy from the export (default: the rest)
    #[arg(long, value_parser = options::size)]
    length: Option<usize>,
    #[command(flatten)]
    s3: options::S3,
    #[command(flatten)]
    gusli: options::Gusli,
}

enum Place<'a> {
    File(&'a Path),
    Object(&'a str, &'a str),
    Export(&'a str),
}

impl<'a> Place<'a> {
    fn of(path: &'a Path) -> Self {
        match path.to_str().and_then(|text| text.split_once("://")) {
            Some(("s3", rest)) => rest
                .split_once('/')
                .map_or(Self::Object(rest, ""), |(bucket, key)| Self::Object(bucket, key)),
            Some(("gusli", id)) => Self::Export(id),
            _ => Self::File(path),
        }
    }
}

fn open(path: &Path) -> anyhow::Result<File> {
    let kind = path
        .metadata()
        .with_context(|| format!("cannot read {path:?}"))?
        .file_type();
    ensure!(
        kind.is_file() || std::os::unix::fs::FileTypeExt::is_block_device(&kind),
        "{path:?} is not a file or a block device"
    );
    File::open(path).with_context(|| format!("cannot read {path:?}"))
}

/// The file appears under its name only when it is whole.
fn create<T>(path: &Path, name: &str, fill: impl FnOnce(&File) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let path = if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        path.join(name)
    } else {
        path.into()
    };
    let (failed, path) = (
        || format!("cannot write {path:?}"),
        path.canonicalize().unwrap_or(path.clone()),
    );
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return fill(&File::options().write(true).open(&path).with_context(failed)?);
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(".kantele-").permissions(
        path.metadata()
            .map_or(PermissionsExt::from_mode(0o666), |old| old.permissions()),
    );
    let partial = builder
        .tempfile_in(path.parent().filter(|folder| *folder != "").unwrap_or(Path::new(".")))
        .with_context(failed)?;
    let result = fill(partial.as_file())?;
    partial.as_file().sync_all().with_context(failed)?;
    partial
        .persist(&path)
        .map_err(|failure| failure.error)
        .with_context(failed)?;
    Ok(result)
}

/// Moves `bytes` between the start of a file and an export. A write keeps the rest of its last block.
fn copy_blocks(
    device: &mut Device,
    file: &File,
    start: u64,
    bytes: u64,
    is_write: bool,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let block = device.info().block_bytes as usize;
    ensure!(
        start.is_multiple_of(block as u64),
        "--offset must be a multiple of the block size, {block}"
    );
    let room = device.info().bytes.saturating_sub(start);
    ensure!(
        bytes <= room,
        "the export has {room} bytes from that offset on, and not {bytes}"
    );
    bar.set_length(bytes);
    let wanted = |at: u64| usize::try_from(bytes - at).map_or(GUSLI_BLOCK_BYTES, |left| left.min(GUSLI_BLOCK_BYTES));
    let mut free: Vec<_> = device
        .allocate(GUSLI_DEPTH * GUSLI_BLOCK_BYTES)?
        .into_chunks(GUSLI_BLOCK_BYTES)
        .collect();
    let mut positions = (0..bytes).step_by(GUSLI_BLOCK_BYTES);
    loop {
        while let Some((mut buffer, at)) = free.pop().and_then(|buffer| Some((buffer, positions.next()?))) {
            drop(buffer.split_off(wanted(at).next_multiple_of(block)));
            if is_write && wanted(at) < buffer.len() {
                let read = device
                    .run(Request::read(start + at, buffer).with_tag(u64::MAX))
                    .into_result()?;
                buffer = read.into_segments().next().expect("it has one").buffer;
            }
            if is_write {
                file.read_exact_at(&mut buffer[..wanted(at)], at)
                    .context("cannot read the file")?;
            }
            device.submit(if is_write { Request::write } else { Request::read }(start + at, buffer).with_tag(at))?;
        }
        let Some(completion) = device.wait(None) else { break };
        let at = completion.tag;
        free.extend(completion.into_result()?.into_segments().map(|segment| segment.buffer));
        if !is_write {
            file.write_all_at(&free[free.len() - 1][..wanted(at)], at)
                .context("cannot write the file")?;
        }
        bar.inc(wanted(at) as u64);
    }
    if is_write && !device.info().is_stock {
        device.run(Request::flush()).into_result()?;
    }
    Ok(())
}

fn describe(client: &Client, Report { bytes, fallback, .. }: Report) -> (u64, &'static str) {
    fallback
        .as_ref()
        .inspect(|reason| eprintln!("fell back to HTTP: {}", reason.replace(char::is_control, " ")));
    (
        bytes,
        if fallback.is_some() {
            "http"
        } else {
            options::transport_name(client.transport())
        },
    )
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let (bar, start) = (
        ProgressBar::new(0)
            .with_style(style)
            .with_finish(indicatif::ProgressFinish::AndClear),
        arguments.offset as u64,
    );
    let progress = |part, total| {
        bar.set_length(total);
        bar.inc(part);
    };
    let (source, target) = (Place::of(&arguments.source), Place::of(&arguments.target));
    let (from_export, to_export) = (matches!(source, Place::Export(_)), matches!(target, Place::Export(_)));
    ensure!(
        start == 0 || from_export || to_export,
        "--offset is only for a Gusli export"
    );
    ensure!(
        arguments.length.is_none() || from_export,
        "--length is only for a copy from a Gusli export"
    );
    let (bytes, transport) = match (source, target) {
        (Place::Object(_, ""), _) => bail!("an object needs a bucket and a key"),
        (Place::File(path), Place::Object(bucket, key)) => {
            let name = if key.is_empty() || key.ends_with('/') {
                path.file_name().unwrap_or_default().to_str()
            } else {
                Some("")
            };
            let key = format!("{key}{}", name.context("the file's name is not UTF-8, so give a key")?);
            let (file, client) = (open(path)?, Client::new(arguments.s3.config()?)?);
            describe(&client, client.put_file(bucket, &key, &file, progress)?)
        }
        (Place::Object(bucket, key), Place::File(path)) => {
            let (client, name) = (
                Client::new(arguments.s3.config()?)?,
                key.rsplit('/').next().unwrap_or_default(),
            );
            describe(
                &client,
                create(path, name, |file| Ok(client.get_file(bucket, key, file, progress)?))?,
            )
        }
        (Place::File(path), Place::Export(id)) => {
            let mut file = open(path)?;
            let bytes = file.seek(SeekFrom::End(0))?;
            copy_blocks(&mut arguments.gusli.open(id, true)?, &file, start, bytes, true, &bar)
                .map(|()| (bytes, "gusli"))?
        }
        (Place::Export(id), Place::File(path)) => {
            let mut device = arguments.gusli.open(id, false)?;
            let bytes = arguments
                .length
                .map_or(device.info().bytes.saturating_sub(start), |length| length as u64);
            create(path, id, |file| {
                copy_blocks(&mut device, file, start, bytes, false, &bar)
            })
            .map(|()| (bytes, "gusli"))?
        }
        _ => bail!("one side must be a file, and the other s3://BUCKET/KEY or gusli://ID"),
    };
    bar.finish_and_clear();
    println!(
        "copied {} by {transport} in {:.2} s",
        HumanBytes(bytes),
        bar.elapsed().as_secs_f64()
    );
    Ok(())
}
