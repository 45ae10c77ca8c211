//! A worker's uploads.

use std::fs::File;
use std::io::{self, Read};

use anyhow::{Context, ensure};
use kantele_client::s3::Put;

use super::task::Upload;
use super::worker::Worker;
use crate::local::open_source;
use crate::tree::Stamp;

const CHANGED: &str = "the file has changed while it was being copied";

impl Worker<'_> {
    pub fn upload(&self, task: &Upload) -> anyhow::Result<()> {
        let upload = || {
            let file = open_source(&task.path)?;
            let progress = self.progress(task.bytes());
            let stored = self
                .client
                .put_file(&task.object.bucket, &task.object.key, &file, progress)?;
            self.report.note_fallback(stored.fallback.as_ref());
            self.remove_file(task)?;
            Ok(stored.bytes)
        };
        self.end(task.step(), upload())
    }

    pub fn upload_batch(&mut self, tasks: &[Upload]) -> anyhow::Result<()> {
        let mut memory = self.take_memory()?;
        let room = memory.as_mut_slice().expect("the memory is on the host");
        let mut filled = 0;
        let mut read = Vec::new();
        for task in tasks {
            let range = filled..filled + usize::try_from(task.bytes().expect("a small file has a size"))?;
            match read_whole(task, &mut room[range.clone()]) {
                Ok(()) => {
                    filled = range.end;
                    read.push((task, range));
                }
                Err(error) => self.report.ended([(task.step(), Err(error))]),
            }
        }

        let mut puts = Vec::new();
        for (task, range) in &read {
            puts.push(Put::new(&task.object.key, [memory.piece(range.clone())?]));
        }
        let stored = self.client.put_many(&tasks[0].object.bucket, puts)?;
        self.memory = Some(memory);
        self.report.bar.inc(filled as u64);

        let mut outcomes = Vec::new();
        for ((task, _), stored) in read.iter().zip(stored) {
            let outcome = stored.map_err(anyhow::Error::from).and_then(|stored| {
                self.report.note_fallback(stored.fallback.as_ref());
                self.remove_file(task)
            });
            outcomes.push((task.step(), outcome));
        }
        self.end_all(outcomes)
    }

    /// For `mv`: removes a file that has been stored, unless it has been written to since the planner saw it.
    fn remove_file(&self, task: &Upload) -> anyhow::Result<()> {
        if !self.removes_sources {
            return Ok(());
        }
        let planned = task
            .stamp
            .context("it has been copied, but only a plain file is removed")?;
        ensure!(Stamp::of(&task.path.metadata()?) == planned, "{CHANGED}, and is kept");
        std::fs::remove_file(&task.path).context("it has been copied, but cannot be removed")
    }
}

/// Reads a file that must have exactly the size of `room`.
fn read_whole(task: &Upload, room: &mut [u8]) -> anyhow::Result<()> {
    let read = File::open(&task.path).and_then(|mut file| match file.read_exact(room) {
        Ok(()) => Ok(file.read(&mut [0])? == 0),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        Err(error) => Err(error),
    });
    let has_planned_size = read.context("cannot read it")?;
    ensure!(has_planned_size, CHANGED);
    Ok(())
}
