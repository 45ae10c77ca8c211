//! Copying between the start of a file and a Gusli export, in pieces of which several are in flight.
//!
//! Invariants:
//! - A request's tag is the position of its piece in the file.
//! - Only the last piece is shorter than the others, so a buffer that was cut down for it is not needed again.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use kantele_client::gusli::{Buffer, Device, Request};

use crate::local::{create_whole, open_source};
use crate::options::{self, GusliOptions, Intent};

const PIECE_BYTES: usize = 1 << 20;
const PIECES_IN_FLIGHT: usize = 16;
/// The tag of the one read that a copy to an export may need. No piece has this position.
const LAST_BLOCK_TAG: u64 = u64::MAX;

#[derive(clap::Args)]
#[command(next_help_heading = "Gusli")]
pub struct ExportOptions {
    /// Where on the export to begin
    #[arg(long, value_parser = options::parse_size, default_value = "0")]
    pub offset: usize,
    /// How much to copy from the export (default: the rest)
    #[arg(long, value_parser = options::parse_size)]
    pub length: Option<usize>,
    #[command(flatten)]
    gusli: GusliOptions,
}

impl ExportOptions {
    /// Copies a file to an export, and returns its size.
    pub fn write(&self, path: &Path, id: &str, bar: &ProgressBar) -> anyhow::Result<u64> {
        let mut file = open_source(path)?;
        let bytes = file.seek(SeekFrom::End(0))?;
        let copy = ExportCopy {
            direction: Direction::ToExport,
            device: self.gusli.open(id, Intent::Write)?,
            start: self.offset as u64,
            file: &file,
            bytes,
        };
        copy.run(bar)?;
        Ok(bytes)
    }

    /// Copies from an export to a file, and returns how much.
    pub fn read(&self, id: &str, path: &Path, bar: &ProgressBar) -> anyhow::Result<u64> {
        let device = self.gusli.open(id, Intent::ReadOnly)?;
        let start = self.offset as u64;
        let bytes = match self.length {
            Some(length) => length as u64,
            None => device.info().bytes.saturating_sub(start),
        };
        create_whole(path, |file| {
            let copy = ExportCopy {
                direction: Direction::FromExport,
                device,
                start,
                file,
                bytes,
            };
            copy.run(bar)
        })?;
        Ok(bytes)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToExport,
    FromExport,
}

/// A copy of `bytes` between the start of a file and an export.
struct ExportCopy<'a> {
    direction: Direction,
    device: Device,
    /// Where on the export the copy begins.
    start: u64,
    file: &'a File,
    bytes: u64,
}

fn buffer_of(request: Request) -> Buffer {
    let mut segments = request.into_segments();
    segments.next().expect("a piece has one segment").buffer
}

impl ExportCopy<'_> {
    fn run(mut self, bar: &ProgressBar) -> anyhow::Result<()> {
        self.check_range()?;
        bar.set_length(self.bytes);
        let memory = self.device.allocate(PIECES_IN_FLIGHT * PIECE_BYTES)?;
        let mut positions = (0..self.bytes).step_by(PIECE_BYTES);
        for buffer in memory.into_chunks(PIECE_BYTES) {
            if let Some(position) = positions.next() {
                self.start_piece(position, buffer)?;
            }
        }
        while let Some(completion) = self.device.wait(None) {
            let position = completion.tag;
            let buffer = buffer_of(completion.into_result()?);
            let piece = &buffer[..self.piece_bytes(position)];
            if self.direction == Direction::FromExport {
                let written = self.file.write_all_at(piece, position);
                written.context("cannot write the file")?;
            }
            bar.inc(piece.len() as u64);
            if let Some(position) = positions.next() {
                self.start_piece(position, buffer)?;
            }
        }
        // Stock Gusli has no flush.
        if self.direction == Direction::ToExport && !self.device.info().is_stock {
            self.device.run(Request::flush()).into_result()?;
        }
        Ok(())
    }

    fn check_range(&self) -> anyhow::Result<()> {
        let block = self.device.info().block_bytes;
        ensure!(
            self.start.is_multiple_of(block.into()),
            "--offset must be a multiple of the block size, {block}"
        );
        let room = self.device.info().bytes.saturating_sub(self.start);
        let bytes = self.bytes;
        ensure!(
            bytes <= room,
            "the export has {room} bytes from that offset on, and not {bytes}"
        );
        Ok(())
    }

    /// How many of the file's bytes are in the piece at this position.
    fn piece_bytes(&self, position: u64) -> usize {
        let bytes = (self.bytes - position).min(PIECE_BYTES as u64);
        usize::try_from(bytes).expect("a piece is small")
    }

    fn start_piece(&mut self, position: u64, mut buffer: Buffer) -> anyhow::Result<()> {
        assert_eq!(buffer.len(), PIECE_BYTES);
        let bytes = self.piece_bytes(position);
        let whole_blocks = bytes.next_multiple_of(self.device.info().block_bytes as usize);
        let _unused_end = buffer.split_off(whole_blocks);
        let offset = self.start + position;
        let request = match self.direction {
            Direction::FromExport => Request::read(offset, buffer),
            Direction::ToExport => {
                // Where the file ends in mid-block, the rest of that block keeps what it holds.
                if bytes < whole_blocks {
                    let read = Request::read(offset, buffer).with_tag(LAST_BLOCK_TAG);
                    buffer = buffer_of(self.device.run(read).into_result()?);
                }
                let read = self.file.read_exact_at(&mut buffer[..bytes], position);
                read.context("cannot read the file")?;
                Request::write(offset, buffer)
            }
        };
        self.device.submit(request.with_tag(position))?;
        Ok(())
    }
}
