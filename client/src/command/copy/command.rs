//! The arguments of `cp`, and its four kinds of copy.

use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use kantele_client::s3::{Client, Report};

use super::export::{Direction, ExportCopy};
use super::file::{create_whole, open_source, target_path};
use crate::options::{self, Intent};

#[derive(clap::Args)]
pub struct CopyArguments {
    /// A file, s3://BUCKET/KEY or gusli://ID
    source: PathBuf,
    /// The same, or a folder, or s3://BUCKET/PREFIX/. One of the two is on this machine's file system
    target: PathBuf,
    /// Where on the export to begin
    #[arg(long, value_parser = options::parse_size, default_value = "0")]
    offset: usize,
    /// How much to copy from the export (default: the rest)
    #[arg(long, value_parser = options::parse_size)]
    length: Option<usize>,
    #[command(flatten)]
    s3: options::S3Options,
    #[command(flatten)]
    gusli: options::GusliOptions,
}

/// One side of a copy.
enum Place<'a> {
    File(&'a Path),
    Object { bucket: &'a str, key: &'a str },
    Export { id: &'a str },
}

impl<'a> Place<'a> {
    fn parse(argument: &'a Path) -> Self {
        let text = argument.to_str().unwrap_or_default();
        if let Some(rest) = text.strip_prefix("s3://") {
            let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
            Self::Object { bucket, key }
        } else if let Some(id) = text.strip_prefix("gusli://") {
            Self::Export { id }
        } else {
            Self::File(argument)
        }
    }

    fn is_export(&self) -> bool {
        matches!(self, Self::Export { .. })
    }
}

/// What the last line says of a finished copy.
struct Copied {
    bytes: u64,
    transport: &'static str,
}

impl Copied {
    /// Describes a copy by S3, and tells the user if it fell back to HTTP.
    fn by_s3(client: &Client, report: &Report) -> Self {
        let transport = match &report.fallback {
            Some(reason) => {
                options::report_fallback(reason);
                "http"
            }
            None => client.transport().name(),
        };
        let bytes = report.bytes;
        Self { bytes, transport }
    }

    fn by_gusli(bytes: u64) -> Self {
        let transport = "gusli";
        Self { bytes, transport }
    }
}

/// The key that a file is stored under: the given key, with the file's name behind it if the key is only a prefix.
fn key_for_file(key: &str, path: &Path) -> anyhow::Result<String> {
    let is_prefix = key.is_empty() || key.ends_with('/');
    if !is_prefix {
        return Ok(key.into());
    }
    let name = path.file_name().unwrap_or_default().to_str();
    let name = name.context("the file's name is not UTF-8, so give a key")?;
    Ok(format!("{key}{name}"))
}

struct Copier<'a> {
    arguments: &'a CopyArguments,
    bar: ProgressBar,
}

impl Copier<'_> {
    fn show_progress(&self, part_bytes: u64, total_bytes: u64) {
        self.bar.set_length(total_bytes);
        self.bar.inc(part_bytes);
    }

    fn upload(&self, path: &Path, bucket: &str, key: &str) -> anyhow::Result<Copied> {
        let key = key_for_file(key, path)?;
        let file = open_source(path)?;
        let client = Client::new(self.arguments.s3.config()?)?;
        let report = client.put_file(bucket, &key, &file, |part, total| self.show_progress(part, total))?;
        Ok(Copied::by_s3(&client, &report))
    }

    fn download(&self, bucket: &str, key: &str, path: &Path) -> anyhow::Result<Copied> {
        let client = Client::new(self.arguments.s3.config()?)?;
        let name = key.rsplit('/').next().unwrap_or_default();
        let report = create_whole(&target_path(path, name), |file| {
            Ok(client.get_file(bucket, key, file, |part, total| self.show_progress(part, total))?)
        })?;
        Ok(Copied::by_s3(&client, &report))
    }

    fn write_export(&self, path: &Path, id: &str) -> anyhow::Result<Copied> {
        let mut file = open_source(path)?;
        let bytes = file.seek(SeekFrom::End(0))?;
        let copy = ExportCopy {
            direction: Direction::ToExport,
            device: self.arguments.gusli.open(id, Intent::Write)?,
            start: self.arguments.offset as u64,
            file: &file,
            bytes,
        };
        copy.run(&self.bar)?;
        Ok(Copied::by_gusli(bytes))
    }

    fn read_export(&self, id: &str, path: &Path) -> anyhow::Result<Copied> {
        let device = self.arguments.gusli.open(id, Intent::ReadOnly)?;
        let start = self.arguments.offset as u64;
        let bytes = match self.arguments.length {
            Some(length) => length as u64,
            None => device.info().bytes.saturating_sub(start),
        };
        create_whole(&target_path(path, id), |file| {
            let copy = ExportCopy {
                direction: Direction::FromExport,
                device,
                start,
                file,
                bytes,
            };
            copy.run(&self.bar)
        })?;
        Ok(Copied::by_gusli(bytes))
    }
}

pub fn run(arguments: &CopyArguments) -> anyhow::Result<()> {
    let source = Place::parse(&arguments.source);
    let target = Place::parse(&arguments.target);
    ensure!(
        arguments.offset == 0 || source.is_export() || target.is_export(),
        "--offset is only for a Gusli export"
    );
    ensure!(
        arguments.length.is_none() || source.is_export(),
        "--length is only for a copy from a Gusli export"
    );

    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let copier = Copier { arguments, bar };
    let copied = match (source, target) {
        (Place::Object { key: "", .. }, _) => bail!("an object needs a bucket and a key"),
        (Place::File(path), Place::Object { bucket, key }) => copier.upload(path, bucket, key)?,
        (Place::Object { bucket, key }, Place::File(path)) => copier.download(bucket, key, path)?,
        (Place::File(path), Place::Export { id }) => copier.write_export(path, id)?,
        (Place::Export { id }, Place::File(path)) => copier.read_export(id, path)?,
        _ => bail!("one side must be a file, and the other s3://BUCKET/KEY or gusli://ID"),
    };
    copier.bar.finish_and_clear();

    let size = HumanBytes(copied.bytes);
    let seconds = copier.bar.elapsed().as_secs_f64();
    println!("copied {size} by {} in {seconds:.2} s", copied.transport);
    Ok(())
}
