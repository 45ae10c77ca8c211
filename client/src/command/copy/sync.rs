//! `sync`: going through two sorted trees side by side, and copying what the destination lacks.
//!
//! It keeps no record. A file appears whole or not at all, so a run that was interrupted is finished by the next.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::ensure;

use super::folders::{Direction, Entries, FolderOptions, Folders};
use crate::interruption::CANCELLATION;
use crate::job::{self, JobOptions, Queue, Sources};
use crate::options::{S3Options, ServerOptions};
use crate::place::Place;
use crate::tree::{Entry, Found, Stamp};

#[derive(clap::Args)]
pub struct SyncArguments {
    /// A folder, or s3://BUCKET/PREFIX
    source: PathBuf,
    /// The same. One of the two is on S3
    destination: PathBuf,
    /// Delete from the destination what the source lacks
    #[arg(long)]
    delete: bool,
    /// Compare sizes, and not times
    #[arg(long)]
    size_only: bool,
    /// Download also where the file is newer than its object
    #[arg(long, conflicts_with = "size_only")]
    exact_timestamps: bool,
    #[command(flatten)]
    folders: FolderOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    s3: S3Options,
}

pub fn run_sync(arguments: &SyncArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let source = Place::parse(&arguments.source)?;
    let destination = Place::parse(&arguments.destination)?;
    let client = arguments.s3.client(server)?;
    let folders = Folders::new(&client, &arguments.folders, &source, &destination)?;
    let comparison = Comparison {
        arguments,
        folders: &folders,
        unread: Vec::new(),
    };
    job::run(&client, &arguments.job, Sources::default(), |queue| {
        comparison.plan(queue)
    })
}

/// How many entries of a tree are read, and seen to be in order, before any of them is acted on.
const LOOKAHEAD_ENTRIES: usize = 1000;

/// A tree, with its next entries in view.
struct Side<'a> {
    entries: Entries<'a>,
    ahead: VecDeque<Entry>,
}

impl<'a> Side<'a> {
    fn new(entries: Entries<'a>) -> anyhow::Result<Self> {
        let ahead = VecDeque::new();
        let mut side = Self { entries, ahead };
        side.read_ahead()?;
        Ok(side)
    }

    fn take(&mut self) -> anyhow::Result<Entry> {
        self.read_ahead()?;
        Ok(self.ahead.pop_front().expect("it has been looked at"))
    }

    fn read_ahead(&mut self) -> anyhow::Result<()> {
        while self.ahead.len() < LOOKAHEAD_ENTRIES
            && let Some(entry) = self.entries.next().transpose()?
        {
            // Out of order, a name would seem to be missing from one side, and be deleted.
            let is_next = |last: &Entry| last.name < entry.name || last.is_obstacle() || entry.is_obstacle();
            ensure!(
                self.ahead.back().is_none_or(is_next),
                "{:?} is listed out of order",
                entry.name
            );
            self.ahead.push_back(entry);
        }
        Ok(())
    }
}

struct Comparison<'a> {
    arguments: &'a SyncArguments,
    folders: &'a Folders<'a>,
    /// The names in the source that could not be read. Nothing at or below them is deleted.
    unread: Vec<String>,
}

impl Comparison<'_> {
    fn plan(mut self, queue: &mut Queue<'_>) -> anyhow::Result<()> {
        let mut sources = Side::new(self.folders.sources(queue.removes_sources()))?;
        let mut destinations = Side::new(self.folders.destinations()?)?;
        if let Direction::Down { from, .. } | Direction::Across { from, .. } = &self.folders.direction {
            let may_be_mistyped = sources.ahead.is_empty() && !from.key.is_empty();
            ensure!(
                !(may_be_mistyped && self.arguments.delete && !destinations.ahead.is_empty()),
                "nothing is under {from}, so --delete would empty the destination"
            );
        }
        loop {
            CANCELLATION.check()?;
            let order = match (sources.ahead.front(), destinations.ahead.front()) {
                (None, None) => return Ok(()),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                // An obstacle has no sure place in the order, since a name that is not UTF-8 has been altered.
                (Some(source), _) if source.is_obstacle() => Ordering::Less,
                (_, Some(destination)) if destination.is_obstacle() => Ordering::Greater,
                (Some(source), Some(destination)) => source.name.cmp(&destination.name),
            };
            match order {
                Ordering::Less => self.copy(queue, sources.take()?)?,
                Ordering::Greater => self.only_in_destination(queue, &destinations.take()?)?,
                Ordering::Equal => {
                    let source = sources.take()?;
                    if self.differ(&source.found, &destinations.take()?.found) {
                        self.copy(queue, source)?;
                    }
                }
            }
        }
    }

    fn differ(&self, source: &Found, destination: &Found) -> bool {
        let (Found::Data { stamp: new, .. }, Found::Data { stamp: old, .. }) = (source, destination) else {
            return true;
        };
        let is_outdated = match self.folders.direction {
            _ if self.arguments.size_only => false,
            // A download gives the file its object's time.
            Direction::Down { .. } if self.arguments.exact_timestamps => new.modified != old.modified,
            Direction::Down { .. } | Direction::Up { .. } => new.modified > old.modified,
            // Both times are whole seconds, so with equal ones it is unknown which came first.
            Direction::Across { .. } => new.modified >= old.modified,
        };
        new.bytes != old.bytes || is_outdated
    }

    fn copy(&mut self, queue: &mut Queue<'_>, source: Entry) -> anyhow::Result<()> {
        if source.is_obstacle() {
            self.unread.push(source.name.trim_end_matches('/').into());
        }
        if !self.folders.takes(&source) {
            return Ok(());
        }
        if let Found::Data { stamp, .. } = source.found
            && !queue.report.is_dry_run()
        {
            wait_for_next_second(stamp);
        }
        self.folders.copy(queue, source)
    }

    fn only_in_destination(&self, queue: &mut Queue<'_>, entry: &Entry) -> anyhow::Result<()> {
        let is_unwanted = self.arguments.delete && self.folders.takes(entry) && !self.is_unread(&entry.name);
        match entry.found {
            Found::Draft => self.folders.sweep(queue, &entry.name),
            Found::Data { stamp, .. } if is_unwanted => self.folders.delete(queue, &entry.name, stamp.bytes)?,
            Found::Data { .. } | Found::Obstacle(_) => {}
        }
        Ok(())
    }

    fn is_unread(&self, name: &str) -> bool {
        self.unread.iter().any(|unread| {
            let rest = name.strip_prefix(unread.as_str());
            rest.is_some_and(|rest| unread.is_empty() || rest.is_empty() || rest.starts_with('/'))
        })
    }
}

/// S3 tells times in whole seconds. So a source is copied only once the second of its last change is over. Its copy is
/// then plainly newer, and so is any later change.
fn wait_for_next_second(source: Stamp) {
    let since_1970 = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let now = since_1970(SystemTime::now());
    if since_1970(source.modified).as_secs() == now.as_secs() {
        std::thread::sleep(Duration::from_secs(now.as_secs() + 1) - now);
    }
}
