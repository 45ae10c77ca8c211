//! `bench s3`. Each thread has one piece of memory and objects of its own, and makes one call at a time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kantele_client::s3::{Client, Memory};
use serde_json::json;

use super::summary::Summary;
use crate::{options, pattern};

#[derive(clap::Args)]
pub struct S3BenchArguments {
    /// As s3://BUCKET. It must exist; the objects' keys start with kantele-bench/
    bucket: String,
    /// Run the write phase, and leave its objects (default: write, read, and delete)
    #[arg(long)]
    write: bool,
    /// Run the read phase, on the objects of an earlier write phase
    #[arg(long)]
    read: bool,
    /// Of each object
    #[arg(long, value_parser = options::parse_size, default_value = "8m")]
    size: usize,
    /// For each thread
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    objects: u32,
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Go over the objects again and again until each phase has lasted this long
    #[arg(long, value_parser = options::parse_seconds, default_value = "0")]
    seconds: Duration,
    /// Write a pattern of its own to each object, and check it when reading
    #[arg(long)]
    verify: bool,
    /// Use memory of these GPUs, dealt out to the threads
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    gpu: Vec<usize>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    s3: options::S3Options,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Write,
    Read,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::Read => "read",
        }
    }
}

impl S3BenchArguments {
    fn phases(&self) -> &'static [Phase] {
        match (self.write, self.read) {
            (true, false) => &[Phase::Write],
            (false, true) => &[Phase::Read],
            _ => &[Phase::Write, Phase::Read],
        }
    }

    /// Whether the run removes its objects. It leaves them if it was told which phases to run.
    fn deletes_objects(&self) -> bool {
        !self.write && !self.read
    }

    /// The GPU whose memory a thread uses, or `None` for host memory.
    fn gpu_of(&self, thread: u16) -> Option<usize> {
        self.gpu.iter().copied().cycle().nth(thread.into())
    }
}

struct S3Worker<'a> {
    arguments: &'a S3BenchArguments,
    client: &'a Client,
    bucket: &'a str,
    thread: u16,
    memory: Memory,
    /// With verification: where patterns are made and compared, since the memory may be on a GPU.
    host_copy: Vec<u8>,
    fallback_reasons: BTreeSet<String>,
    unchecked_bytes: u64,
}

impl<'a> S3Worker<'a> {
    fn new(arguments: &'a S3BenchArguments, client: &'a Client, thread: u16) -> anyhow::Result<Self> {
        let mut memory = match arguments.gpu_of(thread) {
            Some(gpu) => client.allocate_on_gpu(gpu, arguments.size)?,
            None => client.allocate(arguments.size)?,
        };
        if let Some(on_host) = memory.as_mut_slice() {
            pattern::fill(on_host, u64::MAX);
        }
        let copy_bytes = if arguments.verify { arguments.size } else { 0 };
        Ok(Self {
            arguments,
            client,
            bucket: options::bucket_name(&arguments.bucket),
            thread,
            memory,
            host_copy: vec![0; copy_bytes],
            fallback_reasons: BTreeSet::new(),
            unchecked_bytes: 0,
        })
    }

    fn key(&self, object: u32) -> String {
        format!("kantele-bench/{}/{object}", self.thread)
    }

    /// Goes over the thread's objects once, and then again and again until the phase has lasted long enough.
    fn run(&mut self, phase: Phase) -> anyhow::Result<Summary> {
        let objects = self.arguments.objects;
        let mut summary = Summary::new();
        let began = Instant::now();
        for (calls, object) in (0..objects).cycle().enumerate() {
            let has_done_each_object = calls >= objects as usize;
            if has_done_each_object && began.elapsed() >= self.arguments.seconds {
                break;
            }
            self.move_object(phase, object, &mut summary)?;
        }
        summary.elapsed = began.elapsed();
        Ok(summary)
    }

    /// Writes or reads one object. Only the client's call counts towards its latency.
    fn move_object(&mut self, phase: Phase, object: u32, summary: &mut Summary) -> anyhow::Result<()> {
        let bucket = self.bucket;
        let key = self.key(object);
        let seed = (u64::from(self.thread) << 32) | u64::from(object);
        if self.arguments.verify {
            // Before a read the memory gets another pattern, so that a read which moves nothing is noticed.
            let seed_before = if phase == Phase::Write { seed } else { !seed };
            pattern::fill(&mut self.host_copy, seed_before);
            self.memory.write(0, &self.host_copy)?;
        }

        let started = Instant::now();
        let result = match phase {
            Phase::Write => self.client.put(bucket, &key, &self.memory, ..),
            Phase::Read => self.client.get(bucket, &key, 0, &mut self.memory, ..),
        };
        let report = result.with_context(|| format!("cannot {} s3://{bucket}/{key}", phase.name()))?;
        summary.record(started.elapsed(), report.bytes);

        self.unchecked_bytes += report.unchecked_bytes;
        if let Some(reason) = report.fallback {
            self.fallback_reasons.insert(reason);
        }
        let found = report.object_bytes;
        let size = self.arguments.size;
        ensure!(found == size as u64, "{key} has {found} bytes, and not {size}");
        if self.arguments.verify && phase == Phase::Read {
            self.memory.read(0, &mut self.host_copy)?;
            ensure!(pattern::matches(&self.host_copy, seed), "verification of {key} failed");
        }
        Ok(())
    }

    fn delete_objects(&self) -> anyhow::Result<()> {
        for object in 0..self.arguments.objects {
            self.client.delete(self.bucket, &self.key(object))?;
        }
        Ok(())
    }
}

pub fn run_s3(arguments: &S3BenchArguments, server: &options::ServerOptions) -> anyhow::Result<()> {
    let client = arguments.s3.client(server)?;
    let mut workers = Vec::new();
    for thread in 0..arguments.threads {
        workers.push(S3Worker::new(arguments, &client, thread)?);
    }
    let transport = client.transport().name();
    let staging_reason = workers.iter().find_map(|worker| worker.memory.staging_reason());
    if let Some(reason) = &staging_reason {
        eprintln!("staged through host memory: {reason}");
    }
    let is_staged = staging_reason.is_some();
    let mut result = json!({"transport": transport, "staged": is_staged, "staging_reason": staging_reason});

    for &phase in arguments.phases() {
        let summary = Summary::of_threads(&mut workers, |worker| worker.run(phase))?;
        result[phase.name()] = summary.to_json();
        if !arguments.json {
            let remark = if is_staged { ", staged" } else { "" };
            summary.print(&format!("{} by {transport}{remark}", phase.name()));
        }
    }

    let mut unchecked_bytes = 0;
    let mut fallback_reasons = BTreeSet::new();
    for worker in workers {
        if arguments.deletes_objects() {
            worker.delete_objects()?;
        }
        unchecked_bytes += worker.unchecked_bytes;
        fallback_reasons.extend(worker.fallback_reasons);
    }
    for reason in &fallback_reasons {
        options::report_fallback(reason);
    }
    if arguments.json {
        result["unchecked_bytes"] = json!(unchecked_bytes);
        result["fallbacks"] = json!(fallback_reasons);
        println!("{result}");
    }
    Ok(())
}
