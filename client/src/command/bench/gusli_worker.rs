//! One thread of `bench gusli`, with a session and a part of the device of its own.
//!
//! The thread's part is cut into *units*, each the size of one range, and the units into *rows* of `depth`. Each
//! request in flight is a *slot*, and slot `s` has the units at `row * depth + s`.
//!
//! Invariants:
//! - A request's tag is the index of its slot, and a slot has one request: in flight, or between phases idle.
//! - A request touches only units of its own slot. So no two requests in flight overlap, and what each unit holds is
//!   always known.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kantele_client::gusli::{Device, Request, Segment};

use super::gusli_arguments::{AccessPattern, GusliBenchArguments};
use super::summary::Summary;
use crate::options::Intent;
use crate::pattern;

/// The most completions that share one look at the clock, and whose successors share one start.
const BATCH_MAX: usize = 32;
/// The most memory that one thread's requests may have.
const MEMORY_BYTES_MAX: usize = 64 << 30;

/// When a phase stops making requests.
#[derive(Clone, Copy)]
pub enum PhaseEnd {
    After(Duration),
    /// When every unit has had its turn. This is for the sequential patterns.
    AfterEveryUnit,
}

/// The state of one request in flight.
#[derive(Clone, Default)]
struct Slot {
    /// When the request was made, counted from the phase's start.
    started: Duration,
    is_write: bool,
    /// For the sequential patterns: the row at which the slot's next request begins.
    next_row: u64,
    /// How many of the slot's requests have completed in this phase.
    turns: u64,
}

pub struct GusliWorker<'a> {
    arguments: &'a GusliBenchArguments,
    device: Device,
    /// Where on the device the thread's part begins.
    start: u64,
    rows: u64,
    slots: Vec<Slot>,
    idle: Vec<Request>,
    /// With verification: how often each unit has been written, modulo 256.
    versions: Vec<u8>,
    /// Sets this run's patterns apart from those that an earlier run has left on the device.
    seed: u64,
    random: fastrand::Rng,
}

fn slot_index(request: &Request) -> usize {
    usize::try_from(request.tag).expect("a tag is a slot's index")
}

/// The size of one row. It saturates, so that the checks refuse a row that is too large.
fn row_bytes(arguments: &GusliBenchArguments) -> usize {
    arguments.size.saturating_mul(arguments.depth.into())
}

/// Checks the arguments against the device, and returns the number of rows in each thread's part.
fn rows_of_each_thread(arguments: &GusliBenchArguments, device: &Device) -> anyhow::Result<u64> {
    let block = device.info().block_bytes as usize;
    ensure!(
        arguments.size > 0 && arguments.size.is_multiple_of(block) && arguments.offset.is_multiple_of(block),
        "--size and --offset must be multiples of the block size, {block}"
    );
    let mut span_bytes = device.info().bytes.saturating_sub(arguments.offset as u64);
    if let Some(wanted) = arguments.span {
        span_bytes = span_bytes.min(wanted as u64);
    }
    let rows = span_bytes / u64::from(arguments.threads) / row_bytes(arguments) as u64;
    ensure!(
        rows >= arguments.ranges.into(),
        "the device or the span is smaller than threads x depth x ranges x size"
    );
    ensure!(
        row_bytes(arguments) <= MEMORY_BYTES_MAX / arguments.ranges as usize,
        "depth x ranges x size may be 64 GiB"
    );
    Ok(rows)
}

/// Makes a read request for each slot, with memory for all of its ranges.
fn new_requests(arguments: &GusliBenchArguments, device: &Device, thread: u64) -> anyhow::Result<Vec<Request>> {
    let ranges = arguments.ranges as usize;
    let mut memory = device.allocate(row_bytes(arguments) * ranges)?;
    pattern::fill(&mut memory, thread);
    let mut buffers = memory.into_chunks(arguments.size);
    let mut requests = Vec::new();
    for tag in 0..arguments.depth.into() {
        let own_buffers = buffers.by_ref().take(ranges);
        let segments = own_buffers.map(|buffer| Segment { offset: 0, buffer });
        requests.push(Request::read_scattered(segments).with_tag(tag));
    }
    Ok(requests)
}

impl<'a> GusliWorker<'a> {
    /// Opens a session for the thread with this number.
    pub fn new(arguments: &'a GusliBenchArguments, thread: u64) -> anyhow::Result<Self> {
        let intent = if arguments.pattern.only_reads() && !arguments.verify {
            Intent::ReadOnly
        } else {
            Intent::Write
        };
        let device = arguments.gusli.open(&arguments.id, intent)?;
        let rows = rows_of_each_thread(arguments, &device)?;
        let idle = new_requests(arguments, &device, thread)?;
        let verified_units = if arguments.verify {
            usize::try_from(rows * u64::from(arguments.depth))?
        } else {
            0
        };
        Ok(Self {
            arguments,
            device,
            start: arguments.offset as u64 + thread * rows * row_bytes(arguments) as u64,
            rows,
            slots: vec![Slot::default(); arguments.depth.into()],
            idle,
            versions: vec![0; verified_units],
            seed: fastrand::u64(..),
            random: fastrand::Rng::new(),
        })
    }

    /// Runs one phase, and returns when all of its requests have completed.
    pub fn run(&mut self, pattern: AccessPattern, end: PhaseEnd) -> anyhow::Result<Summary> {
        let mut summary = Summary::new();
        let request_bytes = self.arguments.size as u64 * u64::from(self.arguments.ranges);
        let turns_for_every_unit = self.rows.div_ceil(self.arguments.ranges.into());
        // With at most half of the slots in a batch, the server works on the other half meanwhile.
        let batch_size = BATCH_MAX.min(self.slots.len().div_ceil(2));

        let began = Instant::now();
        self.start_every_slot(pattern)?;
        while let Some(mut completion) = self.device.wait(None) {
            let now = began.elapsed();
            summary.elapsed = now;
            for place_in_batch in 1..=batch_size {
                let request = completion.into_result().context("a request failed")?;
                let slot = &mut self.slots[slot_index(&request)];
                slot.turns += 1;
                summary.record(now - slot.started, request_bytes);
                let is_slot_done = match end {
                    PhaseEnd::After(duration) => now >= duration,
                    PhaseEnd::AfterEveryUnit => slot.turns == turns_for_every_unit,
                };
                if self.arguments.verify && !slot.is_write {
                    self.verify_read(&request)?;
                }

                let is_batch_full = place_in_batch == batch_size;
                if is_slot_done {
                    self.idle.push(request);
                } else {
                    let request = self.aim(request, pattern, now);
                    // A submission starts all that has been enqueued. After a short batch, the next wait does.
                    if is_batch_full {
                        self.device.submit(request)?;
                    } else {
                        self.device.enqueue(request)?;
                    }
                }
                if is_batch_full {
                    break;
                }
                match self.device.poll() {
                    Some(next) => completion = next,
                    None => break,
                }
            }
        }
        assert_eq!(self.idle.len(), self.slots.len());
        Ok(summary)
    }

    fn start_every_slot(&mut self, pattern: AccessPattern) -> anyhow::Result<()> {
        assert_eq!(self.idle.len(), self.slots.len());
        for slot in &mut self.slots {
            slot.next_row = 0;
            slot.turns = 0;
        }
        for request in std::mem::take(&mut self.idle) {
            let request = self.aim(request, pattern, Duration::ZERO);
            self.device.submit(request)?;
        }
        Ok(())
    }

    /// Turns a slot's finished request into its next one: chooses the direction, and the units.
    #[inline(always)]
    fn aim(&mut self, mut request: Request, pattern: AccessPattern, now: Duration) -> Request {
        let arguments = self.arguments;
        let tag = request.tag;
        let is_write = match pattern {
            AccessPattern::Write | AccessPattern::Randwrite => true,
            AccessPattern::Read | AccessPattern::Randread => false,
            AccessPattern::Randrw => self.random.bool(),
        };
        let slot = &mut self.slots[slot_index(&request)];
        let mut row = if pattern.is_sequential() {
            slot.next_row
        } else {
            self.random.u64(..self.rows)
        };
        // The ranges of a random request are spread evenly over the rows. One range needs no division.
        let rows_between_ranges = if pattern.is_sequential() || arguments.ranges == 1 {
            1
        } else {
            self.rows / u64::from(arguments.ranges)
        };
        for segment in request.segments_mut() {
            debug_assert!(row < self.rows);
            let unit = row * u64::from(arguments.depth) + tag;
            segment.offset = self.start + unit * arguments.size as u64;
            row += rows_between_ranges;
            if row >= self.rows {
                row -= self.rows;
            }
        }
        let was_write = slot.is_write;
        slot.started = now;
        slot.is_write = is_write;
        slot.next_row = row;

        if arguments.verify && is_write {
            self.fill_with_next_versions(&mut request);
        }
        match (was_write, is_write) {
            (false, true) => Request::write_gathered(request.into_segments()).with_tag(tag),
            (true, false) => Request::read_scattered(request.into_segments()).with_tag(tag),
            _ => request,
        }
    }

    fn unit_at(&self, offset: u64) -> usize {
        let offset_in_part = usize::try_from(offset - self.start).expect("the machine has 64 bits");
        offset_in_part / self.arguments.size
    }

    /// The seed of the pattern that the unit at this offset holds now.
    fn seed_at(&self, offset: u64) -> u64 {
        let version = self.versions[self.unit_at(offset)];
        self.seed ^ offset ^ (u64::from(version) << 56)
    }

    fn fill_with_next_versions(&mut self, write: &mut Request) {
        for segment in write.segments_mut() {
            let unit = self.unit_at(segment.offset);
            self.versions[unit] = self.versions[unit].wrapping_add(1);
            pattern::fill(&mut segment.buffer, self.seed_at(segment.offset));
        }
    }

    fn verify_read(&self, read: &Request) -> anyhow::Result<()> {
        for Segment { offset, buffer } in read.segments() {
            let is_right = pattern::matches(buffer, self.seed_at(*offset));
            ensure!(is_right, "verification failed at byte {offset}");
        }
        Ok(())
    }
}
