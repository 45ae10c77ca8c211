//! The command `gusli`: reads of 4 KiB on a schedule, each timed from when it was due.
//!
//! One thread makes the reads, and between two reads it tends the other work. So nothing competes with the reader for
//! its core. It never sleeps, so all that it times is the target and the machine.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kantele_gusli::{Access, Device, DeviceConfig, Location, Options, Request};
use serde_json::{Value, json};

use crate::exchange::{Exchange, ExchangeArguments};
use crate::http::{Pool, Traffic};
use crate::latencies::Latencies;
use crate::schedule::{Schedule, parse_rate, parse_seconds};

const READ_BYTES: usize = 4096;
const READ_TIME_MAX: Duration = Duration::from_secs(60);
/// The first reads register the reader's memory, and fault in the rings.
const WARMING_READS: usize = 1000;
/// The most of a body that one step of the other work moves.
const SLICE_BYTES: usize = 64 << 10;
/// No step of the other work begins this shortly before a read, which it would make late.
const STEP_TIME: Duration = Duration::from_micros(60);

#[derive(clap::Args)]
pub struct GusliArguments {
    /// The server's socket
    #[arg(long)]
    socket: PathBuf,
    /// The export
    #[arg(long, default_value = "11")]
    id: String,
    /// Speak stock Gusli, as NVIDIA's client does
    #[arg(long)]
    stock: bool,
    /// Reads a second. Above 10,000, little time is left for other work
    #[arg(long, value_parser = parse_rate, default_value = "5000")]
    rate: f64,
    #[arg(long, value_parser = parse_seconds, default_value = "2")]
    seconds: Duration,
    /// List every latency
    #[arg(long)]
    samples: bool,
    #[command(subcommand)]
    beside: Option<Beside>,
}

#[derive(clap::Subcommand)]
enum Beside {
    /// Beside HTTP requests in a closed loop. The reads end early if those run out
    Http(Traffic),
    /// Beside one prepared request or RPC, which is made again and again
    Exchange(ExchangeArguments),
}

/// What the thread does between reads.
enum OtherWork<'a> {
    Nothing,
    Http(Box<Pool<'a>>),
    Exchange(Exchange<'a>),
}

impl<'a> OtherWork<'a> {
    fn new(beside: Option<&'a Beside>) -> anyhow::Result<Self> {
        Ok(match beside {
            None => Self::Nothing,
            Some(Beside::Http(traffic)) => Self::Http(Box::new(Pool::warmed(traffic, SLICE_BYTES)?)),
            Some(Beside::Exchange(arguments)) => Self::Exchange(Exchange::new(arguments)?),
        })
    }

    fn step(&mut self, now: Instant) -> anyhow::Result<()> {
        match self {
            Self::Nothing => std::hint::spin_loop(),
            Self::Http(pool) if pool.can_start() => pool.start(now),
            Self::Http(pool) => _ = pool.step(Duration::ZERO)?,
            Self::Exchange(exchange) => exchange.step()?,
        }
        Ok(())
    }

    fn has_run_out(&self) -> bool {
        matches!(self, Self::Http(pool) if !pool.has_more_requests())
    }

    fn postpones_end(&self) -> bool {
        matches!(self, Self::Exchange(exchange) if exchange.awaits_only_answer())
    }

    /// Waits for what is in flight, and returns the number of all answers, with those to RPCs.
    fn finish(self) -> anyhow::Result<usize> {
        match self {
            Self::Nothing => Ok(0),
            Self::Http(mut pool) => pool.drain().map(|()| pool.answers),
            Self::Exchange(mut exchange) => exchange.drain().map(|()| exchange.answers),
        }
    }
}

struct Reader {
    device: Device,
    /// It is `None` only while the device has it.
    request: Option<Request>,
    blocks: u64,
}

impl Reader {
    fn open(arguments: &GusliArguments) -> anyhow::Result<Self> {
        let mut config = DeviceConfig::new(&arguments.id, Location::Socket(arguments.socket.clone()));
        config.access = Access::Read;
        let mut options = Options::default();
        options.fast_paths = !arguments.stock;
        options.spin = Duration::MAX;
        // A reconnection would pass for a slow read.
        options.reconnect_timeout = Duration::ZERO;
        let device = Device::open(&config, &options).context("cannot open the Gusli device")?;
        let blocks = device.info().bytes / READ_BYTES as u64;
        ensure!(blocks > 0, "the device is smaller than one read");
        let request = Request::read(0, device.allocate(READ_BYTES)?).with_timeout(READ_TIME_MAX);
        Ok(Self {
            device,
            request: Some(request),
            blocks,
        })
    }

    fn read_random_block(&mut self) -> anyhow::Result<()> {
        let mut request = self.request.take().expect("a read that fails ends the run");
        request.segments_mut()[0].offset = fastrand::u64(..self.blocks) * READ_BYTES as u64;
        self.request = Some(self.device.run(request).into_result().context("a read has failed")?);
        Ok(())
    }
}

pub fn measure(arguments: &GusliArguments) -> anyhow::Result<Value> {
    let mut reader = Reader::open(arguments)?;
    let mut other_work = OtherWork::new(arguments.beside.as_ref())?;
    for _ in 0..WARMING_READS {
        reader.read_random_block()?;
    }

    let mut latencies = Latencies::default();
    let mut reads = 0;
    let began = Instant::now();
    let mut end = began + arguments.seconds;
    let mut schedule = Schedule::new(began, arguments.rate);
    while schedule.due() < end && !other_work.has_run_out() {
        let now = Instant::now();
        if now >= schedule.due() {
            reader.read_random_block()?;
            latencies.record(schedule.due().elapsed());
            reads += 1;
            schedule.advance();
        } else if now + STEP_TIME <= schedule.due() {
            other_work.step(now)?;
        }
        if other_work.postpones_end() {
            end = now + arguments.seconds;
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    Ok(json!({
        "requests": reads,
        "seconds": seconds,
        "http_requests": other_work.finish()?,
        "latency_us": latencies.into_json(arguments.samples),
    }))
}
