//! A worker's downloads.
//!
//! Invariants:
//! - A file gets its name when it is whole. If it replaces another, it is on the disk before that.
//! - Small files are flushed together, at the end of the job or when something is about to be deleted for them.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, anyhow};
use kantele_client::s3::{self, Get};

use super::task::{Download, LocalFile};
use super::worker::Worker;
use crate::local::{Draft, create_whole};
use crate::tree::Stamp;

const UNWRITABLE: &str = "cannot write the file";

/// A small download, and how it has gone so far.
struct Arrival<'a> {
    task: &'a Download,
    etag: String,
    /// It holds the draft while that waits for a flush.
    outcome: anyhow::Result<Option<Draft>>,
}

impl Worker<'_> {
    pub fn download(&mut self, task: &Download) -> anyhow::Result<()> {
        let outcome = self.fetch_alone(task).and_then(|fetched| {
            self.report.note_fallback(fetched.fallback.as_ref());
            if self.removes_sources {
                // The folders that lead to the file may be new too.
                self.file_systems.flush()?;
            }
            self.remove_source(&task.object, &fetched.etag)?;
            Ok(fetched.bytes)
        });
        self.end(task.step(), outcome)
    }

    fn fetch_alone(&mut self, task: &Download) -> anyhow::Result<s3::Report> {
        let client = self.client;
        let progress = self.progress(task.bytes());
        let fill = |file: &File| Ok(client.get_file(&task.object.bucket, &task.object.key, file, &progress)?);
        match &task.file {
            LocalFile::Named(path) => create_whole(path, fill),
            LocalFile::InFolder { root, name, stamp } => {
                let draft = self.folder.begin(root, name)?;
                let fetched = fill(draft.file())?;
                draft.file().set_modified(stamp.modified).context(UNWRITABLE)?;
                draft.publish_durably().context(UNWRITABLE)?;
                Ok(fetched)
            }
        }
    }

    pub fn download_batch(&mut self, tasks: &[Download]) -> anyhow::Result<()> {
        let sizes: Vec<usize> = tasks.iter().map(small_size).collect();
        let mut memory = self.take_memory()?;
        let mut room = memory.piece_mut(..)?;
        let mut gets = Vec::new();
        for (task, &bytes) in tasks.iter().zip(&sizes) {
            gets.push(Get::new(&task.object.key, [room.take_front(bytes)?]));
        }
        let results = self.client.get_many(&tasks[0].object.bucket, gets)?;

        let mut values = memory.as_slice().expect("the memory is on the host");
        let mut arrivals = Vec::new();
        for ((task, bytes), result) in tasks.iter().zip(sizes).zip(results) {
            let value = values.split_off(..bytes).expect("there is room for all");
            let (etag, outcome) = match result {
                // It has been overwritten since it was listed.
                Ok(Some(fetched)) if fetched.object_bytes != bytes as u64 => {
                    self.download(task)?;
                    continue;
                }
                Ok(Some(fetched)) => {
                    self.report.note_fallback(fetched.fallback.as_ref());
                    (fetched.etag, self.write_small(task, value))
                }
                Ok(None) => (String::new(), Err(anyhow!("it has been deleted since it was listed"))),
                Err(error) => (String::new(), Err(error.into())),
            };
            arrivals.push(Arrival { task, etag, outcome });
            self.report.bar.inc(bytes as u64);
        }
        self.memory = Some(memory);
        self.settle(arrivals)
    }

    /// Writes a small file. It returns the draft if that would replace a file, and else publishes it.
    fn write_small(&mut self, task: &Download, value: &[u8]) -> anyhow::Result<Option<Draft>> {
        let (root, name, stamp) = in_folder(task);
        let draft = self.folder.begin(root, name)?;
        let finish = || {
            draft.file().write_all(value)?;
            draft.file().set_modified(stamp.modified)?;
            if draft.replaces_file() {
                return Ok(Some(draft));
            }
            draft.publish().map(|()| None)
        };
        finish().context(UNWRITABLE)
    }

    /// Publishes the drafts that have waited, removes the sources of a move, and reports the batch.
    fn settle(&self, mut arrivals: Vec<Arrival<'_>>) -> anyhow::Result<()> {
        if arrivals.iter().any(|arrival| matches!(arrival.outcome, Ok(Some(_)))) {
            self.file_systems.flush()?;
        }
        for arrival in &mut arrivals {
            if let Some(draft) = arrival.outcome.as_mut().ok().and_then(Option::take) {
                arrival.outcome = draft.publish().map(|()| None).context(UNWRITABLE);
            }
        }
        if self.removes_sources {
            self.file_systems.flush()?;
        }
        let mut outcomes = Vec::new();
        for Arrival { task, etag, outcome } in arrivals {
            let outcome = outcome.and_then(|_| self.remove_source(&task.object, &etag));
            outcomes.push((task.step(), outcome));
        }
        self.end_all(outcomes)
    }
}

fn in_folder(task: &Download) -> (&Path, &str, Stamp) {
    match &task.file {
        LocalFile::InFolder { root, name, stamp } => (root, name, *stamp),
        LocalFile::Named(_) => unreachable!("only a listed object has a size, and so is in a batch"),
    }
}

fn small_size(task: &Download) -> usize {
    let (_, _, stamp) = in_folder(task);
    stamp.bytes.try_into().expect("a batch has small files")
}
