//! `bench gusli`. Each request in flight keeps to blocks of its own, so that what they hold is always known.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kantele_client::gusli::{Device, Request, Segment};

use crate::summary::Summary;
use crate::{options, pattern};

/// Requests that share one look at the clock, and one start.
const BATCH: usize = 32;
const MEMORY_BYTES_MAX: usize = 64 << 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Pattern {
    Randread,
    Randwrite,
    Randrw,
    Read,
    Write,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The export
    #[arg(long)]
    id: String,
    /// Those that write destroy what the device holds
    #[arg(long, value_enum, default_value = "randread")]
    pattern: Pattern,
    /// Of each range
    #[arg(long, value_parser = options::size, default_value = "4k")]
    size: usize,
    /// Requests in flight for each thread
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=4096))]
    depth: u16,
    /// Ranges in each request
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65536))]
    ranges: u32,
    /// Each has a session of its own
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    #[arg(long, value_parser = options::seconds, default_value = "5")]
    seconds: Duration,
    /// Where on the device to begin
    #[arg(long, value_parser = options::size, default_value = "0")]
    offset: usize,
    /// How much of the device to use (default: the rest)
    #[arg(long, value_parser = options::size)]
    span: Option<usize>,
    /// Overwrite the span with a pattern first, check every read, and read it all back at the end
    #[arg(long)]
    verify: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gusli: options::Gusli,
}

/// One request in flight. Its tag is its index.
#[derive(Clone)]
struct Slot {
    /// Since the phase began.
    started: Duration,
    is_write: bool,
    /// The next of its rows, for the sequential patterns.
    cursor: u64,
}

/// A thread's part of the device is cut into units of one range. Slot `s` has those at `row * depth + s`.
struct Worker<'a> {
    arguments: &'a Arguments,
    device: Device,
    start: u64,
    rows: u64,
    slots: Vec<Slot>,
    idle: Vec<Request>,
    /// With verification: how often each unit has been written.
    versions: Vec<u8>,
    seed: u64,
    random: fastrand::Rng,
}

impl<'a> Worker<'a> {
    fn new(arguments: &'a Arguments, thread: u64) -> anyhow::Result<Self> {
        let &Arguments {
            size,
            depth,
            ranges,
            threads,
            offset,
            verify,
            ..
        } = arguments;
        let device = arguments.gusli.open(
            &arguments.id,
            verify || !matches!(arguments.pattern, Pattern::Read | Pattern::Randread),
        )?;
        let (block, rest) = (
            device.info().block_bytes as usize,
            device.info().bytes.saturating_sub(offset as u64),
        );
        ensure!(
            size > 0 && size % block == 0 && offset % block == 0,
            "--size and --offset must be multiples of the block size, {block}"
        );
        let row_bytes = size.saturating_mul(depth.into());
        let rows =
            rest.min(arguments.span.map_or(u64::MAX, |span| span as u64)) / u64::from(threads) / row_bytes as u64;
        ensure!(
            rows >= ranges.into(),
            "the device or the span is smaller than threads x depth x ranges x size"
        );
        ensure!(
            row_bytes <= MEMORY_BYTES_MAX / ranges as usize,
            "depth x ranges x size may be 64 GiB"
        );
        let mut memory = device.allocate(row_bytes * ranges as usize)?;
        pattern::fill(&mut memory, thread);
        let mut segments = memory.into_chunks(size).map(|buffer| Segment { offset: 0, buffer });
        let idle =
            (0..depth.into()).map(|tag| Request::read_scattered(segments.by_ref().take(ranges as usize)).with_tag(tag));
        Ok(Self {
            arguments,
            device,
            start: offset as u64 + thread * rows * row_bytes as u64,
            rows,
            slots: vec![
                Slot {
                    started: Duration::ZERO,
                    is_write: false,
                    cursor: 0
                };
                depth.into()
            ],
            idle: idle.collect(),
            versions: vec![
                0;
                if verify {
                    usize::try_from(rows * u64::from(depth))?
                } else {
                    0
                }
            ],
            seed: fastrand::u64(..),
            random: fastrand::Rng::new(),
        })
    }

    /// The seed of the pattern that belongs at an offset, after `writes` more.
    fn seed_at(&mut self, offset: u64, writes: u8) -> u64 {
        let version = &mut self.versions[usize::try_from(offset - self.start).expect("it fits") / self.arguments.size];
        *version = version.wrapping_add(writes);
        self.seed ^ offset ^ u64::from(*version) << 56
    }

    #[inline(always)]
    fn aim(&mut self, mut request: Request, pattern: Pattern, now: Duration) -> Request {
        let (
            tag,
            &Arguments {
                size,
                depth,
                ranges,
                verify,
                ..
            },
        ) = (request.tag, self.arguments);
        let is_write = matches!(pattern, Pattern::Write | Pattern::Randwrite)
            || (pattern == Pattern::Randrw && self.random.bool());
        let slot = &mut self.slots[usize::try_from(tag).expect("it is an index")];
        let (mut row, stride) = match pattern {
            Pattern::Read | Pattern::Write => (slot.cursor, 1),
            _ if ranges == 1 => (self.random.u64(..self.rows), 1),
            _ => (self.random.u64(..self.rows), self.rows / u64::from(ranges)),
        };
        for segment in request.segments_mut() {
            segment.offset = self.start + (row * u64::from(depth) + tag) * size as u64;
            row = (row + stride).checked_sub(self.rows).unwrap_or(row + stride);
        }
        let was_write = std::mem::replace(
            slot,
            Slot {
                started: now,
                is_write,
                cursor: row,
            },
        )
        .is_write;
        if verify && is_write {
            request
                .segments_mut()
                .iter_mut()
                .for_each(|segment| pattern::fill(&mut segment.buffer, self.seed_at(segment.offset, 1)));
        }
        match (was_write, is_write) {
            (false, true) => Request::write_gathered(request.into_segments()).with_tag(tag),
            (true, false) => Request::read_scattered(request.into_segments()).with_tag(tag),
            _ => request,
        }
    }

    /// Runs for a time, or without one until every unit has had its turn.
    fn run(&mut self, pattern: Pattern, duration: Option<Duration>) -> anyhow::Result<Summary> {
        let (
            mut summary,
            began,
            Arguments {
                size, ranges, verify, ..
            },
        ) = (Summary::new(), Instant::now(), self.arguments);
        let mut turns_left = vec![self.rows.div_ceil((*ranges).into()); self.slots.len()];
        self.slots.iter_mut().for_each(|slot| slot.cursor = 0);
        for request in std::mem::take(&mut self.idle) {
            let request = self.aim(request, pattern, Duration::ZERO);
            self.device.submit(request)?;
        }
        let batch = BATCH.min(self.slots.len().div_ceil(2));
        while let Some(first) = self.device.wait(None) {
            let (now, mut next, mut count) = (began.elapsed(), Some(first), 0);
            summary.elapsed = now;
            while let Some(completion) = next {
                let request = completion.into_result().context("a request failed")?;
                let index = usize::try_from(request.tag)?;
                summary.record(now - self.slots[index].started, *size as u64 * u64::from(*ranges));
                if *verify && !self.slots[index].is_write {
                    for Segment { offset, buffer } in request.segments() {
                        ensure!(
                            pattern::matches(buffer, self.seed_at(*offset, 0)),
                            "verification failed at byte {offset}"
                        );
                    }
                }
                (turns_left[index], count) = (turns_left[index].wrapping_sub(1), count + 1);
                if duration.map_or(turns_left[index] == 0, |duration| summary.elapsed >= duration) {
                    self.idle.push(request);
                } else {
                    let request = self.aim(request, pattern, now);
                    if count == batch {
                        self.device.submit(request)
                    } else {
                        self.device.enqueue(request)
                    }?;
                }
                next = if count < batch { self.device.poll() } else { None };
            }
        }
        Ok(summary)
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut workers = (0..arguments.threads.into())
        .map(|thread| Worker::new(arguments, thread))
        .collect::<Result<Vec<_>, _>>()?;
    let mut phase = |pattern, duration| Summary::of_threads(&mut workers, |worker| worker.run(pattern, duration));
    arguments.verify.then(|| phase(Pattern::Write, None)).transpose()?;
    let summary = phase(arguments.pattern, Some(arguments.seconds))?;
    arguments.verify.then(|| phase(Pattern::Read, None)).transpose()?;
    if arguments.json {
        println!("{}", summary.to_json());
    } else {
        let name = clap::ValueEnum::to_possible_value(&arguments.pattern).expect("none is skipped");
        summary.print(&format!(
            "{}{}",
            name.get_name(),
            if arguments.verify { ", verified" } else { "" }
        ));
    }
    Ok(())
}
