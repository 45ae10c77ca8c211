//! A source folder and its destination: their entries, and the task that copies one.
//!
//! Invariant: where one prefix lies inside the other, the inner one's keys are not entries of the outer. So a job never
//! copies its own copies, and never overwrites or deletes its own sources.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use kantele_client::s3::Client;

use super::single::{NO_S3, SAME_PLACE};
use crate::job::{Delete, Download, LocalFile, Queue, ServerCopy, Step, Upload};
use crate::local::{Folder, remove_if_abandoned};
use crate::place::{Object, Place};
use crate::tree::{self, Entry, Filter, Found, Links};

/// An error is one of the whole listing.
pub type Entries<'a> = Box<dyn Iterator<Item = anyhow::Result<Entry>> + 'a>;

#[derive(clap::Args)]
pub struct FolderOptions {
    #[command(flatten)]
    pub filter: Filter,
    /// Leave out the symbolic links in a source folder
    #[arg(long, overrides_with = "follow_symlinks")]
    no_follow_symlinks: bool,
    /// Copy what they lead to, as is the default
    #[arg(long)]
    follow_symlinks: bool,
}

pub enum Direction {
    Up { from: Arc<Path>, to: Object },
    Down { from: Object, to: Arc<Path> },
    Across { from: Object, to: Object },
}

pub struct Folders<'a> {
    client: &'a Client,
    options: &'a FolderOptions,
    pub direction: Direction,
}

impl<'a> Folders<'a> {
    pub fn new(
        client: &'a Client,
        options: &'a FolderOptions,
        source: &Place,
        destination: &Place,
    ) -> anyhow::Result<Self> {
        let direction = match (source, destination) {
            (Place::File(from), Place::Object(to)) => {
                let folder = from.metadata().with_context(|| format!("cannot read {from:?}"))?;
                ensure!(folder.is_dir(), "{from:?} is not a folder; copy it with cp");
                Direction::Up {
                    from: from.as_path().into(),
                    to: to.child(""),
                }
            }
            (Place::Object(from), Place::File(to)) => Direction::Down {
                from: from.child(""),
                to: to.as_path().into(),
            },
            (Place::Object(from), Place::Object(to)) => {
                ensure!(from.child("") != to.child(""), SAME_PLACE);
                Direction::Across {
                    from: from.child(""),
                    to: to.child(""),
                }
            }
            _ => bail!(NO_S3),
        };
        Ok(Self {
            client,
            options,
            direction,
        })
    }

    pub fn sources(&self, are_removed: bool) -> Entries<'_> {
        let links = match (self.options.no_follow_symlinks, are_removed) {
            (true, _) => Links::Skip,
            (false, true) => Links::FollowToFiles,
            (false, false) => Links::Follow,
        };
        match &self.direction {
            Direction::Up { from, .. } => Box::new(tree::files(from, links).map(Ok)),
            Direction::Down { from, .. } => self.objects_but(from, None),
            Direction::Across { from, to } => self.objects_but(from, from.name_of(to)),
        }
    }

    /// What the destination holds already. Its symbolic links are left alone.
    pub fn destinations(&self) -> anyhow::Result<Entries<'_>> {
        Ok(match &self.direction {
            Direction::Up { to, .. } => self.objects_but(to, None),
            Direction::Down { to, .. } if to.is_dir() => Box::new(tree::files(to, Links::Skip).map(Ok)),
            Direction::Down { to, .. } if to.exists() => bail!("{to:?} is not a folder"),
            Direction::Down { .. } => Box::new(std::iter::empty()),
            Direction::Across { from, to } => self.objects_but(to, to.name_of(from)),
        })
    }

    fn objects_but<'s>(&'s self, folder: &Object, inner_folder: Option<&'s str>) -> Entries<'s> {
        let is_inner = move |entry: &Entry| inner_folder.is_some_and(|inner| entry.name.starts_with(inner));
        Box::new(tree::objects(self.client, folder).filter(move |entry| !entry.as_ref().is_ok_and(is_inner)))
    }

    /// Whether an entry of either side takes part. A file system has no use for the objects that stand for folders.
    pub fn takes(&self, entry: &Entry) -> bool {
        let is_root = entry.name.is_empty();
        if entry.is_folder_marker() && (is_root || !matches!(self.direction, Direction::Across { .. })) {
            return false;
        }
        is_root || self.options.filter.allows(&entry.name)
    }

    /// Queues the copy of a source's entry.
    pub fn copy(&self, queue: &mut Queue<'_>, entry: Entry) -> anyhow::Result<()> {
        let Entry { name, found } = entry;
        let (stamp, etag) = match found {
            Found::Data { stamp, etag } => (stamp, etag),
            Found::Obstacle(reason) => return self.refuse(queue, &name, reason),
            Found::Draft => return Ok(()),
        };
        match &self.direction {
            Direction::Up { from, to } => queue.upload(Upload {
                path: from.join(&name),
                object: to.child(&name),
                stamp: Some(stamp),
            }),
            Direction::Down { from, to } => match Folder::check_name(&name) {
                Err(reason) => self.refuse(queue, &name, reason),
                Ok(()) => queue.download(Download {
                    object: from.child(&name),
                    file: LocalFile::InFolder {
                        root: to.clone(),
                        name,
                        stamp,
                    },
                }),
            },
            Direction::Across { from, to } if to.name_of(from).is_some_and(|source| name.starts_with(source)) => {
                self.refuse(queue, &name, anyhow!("its destination lies inside the source"))
            }
            Direction::Across { from, to } => queue.copy(ServerCopy {
                from: from.child(&name),
                to: to.child(&name),
                bytes: stamp.bytes,
                etag,
            }),
        }
    }

    fn refuse(&self, queue: &Queue<'_>, name: &str, reason: anyhow::Error) -> anyhow::Result<()> {
        let step = match &self.direction {
            Direction::Up { from, to } => Step::copy("upload", from.join(name).display(), to.child(name), 0),
            Direction::Down { from, to } => Step::copy("download", from.child(name), to.display(), 0),
            Direction::Across { from, to } => Step::copy("copy", from.child(name), to.child(name), 0),
        };
        queue.refuse(step, reason);
        Ok(())
    }

    /// Deletes an entry of the destination. A file goes at once, since a folder of that name may come next.
    pub fn delete(&self, queue: &mut Queue<'_>, name: &str, bytes: u64) -> anyhow::Result<()> {
        match &self.direction {
            Direction::Up { to, .. } | Direction::Across { to, .. } => queue.delete(Delete {
                object: to.child(name),
                bytes,
            }),
            Direction::Down { to, .. } => {
                let path = to.join(name);
                let removed = if queue.report.is_dry_run() {
                    Ok(())
                } else {
                    std::fs::remove_file(&path)
                };
                queue
                    .report
                    .ended([(Step::delete(path.display(), bytes), removed.map_err(Into::into))]);
                Ok(())
            }
        }
    }

    /// Removes what a download that was killed has left in the destination.
    pub fn sweep(&self, queue: &Queue<'_>, draft_name: &str) {
        if let Direction::Down { to, .. } = &self.direction
            && !queue.report.is_dry_run()
        {
            remove_if_abandoned(&to.join(draft_name));
        }
    }
}
