//! `bench s3`.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use kantele_client::s3::{Client, Memory};
use serde_json::json;

use crate::summary::Summary;
use crate::{options, pattern};

#[derive(clap::Args)]
pub struct Arguments {
    /// As s3://BUCKET. It must exist; the objects' keys start with kantele-bench/
    bucket: String,
    /// Run the write phase, and leave its objects (default: write, read, and delete)
    #[arg(long)]
    write: bool,
    /// Run the read phase, on the objects of an earlier write phase
    #[arg(long)]
    read: bool,
    /// Of each object
    #[arg(long, value_parser = options::size, default_value = "8m")]
    size: usize,
    /// For each thread
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    objects: u32,
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Go over the objects again and again until each phase has lasted this long
    #[arg(long, value_parser = options::seconds, default_value = "0")]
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
    s3: options::S3,
}

struct Worker<'a> {
    arguments: &'a Arguments,
    client: &'a Client,
    thread: u16,
    memory: Memory,
    /// With verification.
    copy: Vec<u8>,
    fallbacks: Vec<String>,
    unchecked_bytes: u64,
}

impl Worker<'_> {
    fn key(&self, object: u32) -> String {
        format!("kantele-bench/{}/{object}", self.thread)
    }

    fn run(&mut self, is_write: bool) -> anyhow::Result<Summary> {
        let &Arguments {
            size,
            objects,
            seconds,
            verify,
            ..
        } = self.arguments;
        let (bucket, mut summary, began) = (
            options::bucket_name(&self.arguments.bucket),
            Summary::new(),
            Instant::now(),
        );
        for (count, object) in (0..objects).cycle().enumerate() {
            if count >= objects as usize && began.elapsed() >= seconds {
                break;
            }
            let (key, seed) = (self.key(object), u64::from(self.thread) << 32 | u64::from(object));
            if verify {
                // Before a read, something else, so that one which moves nothing is noticed.
                pattern::fill(&mut self.copy, if is_write { seed } else { !seed });
                self.memory.write(0, &self.copy)?;
            }
            let started = Instant::now();
            let report = if is_write {
                self.client.put(bucket, &key, &self.memory, ..)
            } else {
                self.client.get(bucket, &key, 0, &mut self.memory, ..)
            };
            let report = report
                .with_context(|| format!("cannot {} s3://{bucket}/{key}", if is_write { "write" } else { "read" }))?;
            summary.record(started.elapsed(), report.bytes);
            self.unchecked_bytes += report.unchecked_bytes;
            self.fallbacks
                .extend(report.fallback.filter(|reason| !self.fallbacks.contains(reason)));
            ensure!(
                report.object_bytes == size as u64,
                "{key} has {} bytes, and not {size}",
                report.object_bytes
            );
            if verify && !is_write {
                self.memory.read(0, &mut self.copy)?;
                ensure!(pattern::matches(&self.copy, seed), "verification of {key} failed");
            }
        }
        summary.elapsed = began.elapsed();
        Ok(summary)
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (client, size) = (&Client::new(arguments.s3.config()?)?, arguments.size);
    let mut gpus = arguments.gpu.iter().cycle();
    let worker = |thread| {
        let mut memory = gpus
            .next()
            .map_or_else(|| client.allocate(size), |&gpu| client.allocate_on_gpu(gpu, size))?;
        memory
            .as_mut_slice()
            .into_iter()
            .for_each(|bytes| pattern::fill(bytes, u64::MAX));
        let copy = vec![0; if arguments.verify { size } else { 0 }];
        anyhow::Ok(Worker {
            arguments,
            client,
            thread,
            memory,
            copy,
            fallbacks: Vec::new(),
            unchecked_bytes: 0,
        })
    };
    let mut workers = (0..arguments.threads).map(worker).collect::<Result<Vec<_>, _>>()?;
    let (is_whole, transport) = (
        !arguments.write && !arguments.read,
        options::transport_name(client.transport()),
    );
    let staging_reason = workers.iter().find_map(|worker| worker.memory.staging_reason());
    if let Some(reason) = &staging_reason {
        eprintln!("staged through host memory: {reason}");
    }
    let mut result =
        json!({"transport": transport, "staged": staging_reason.is_some(), "staging_reason": staging_reason});
    for (name, _) in [("write", arguments.write), ("read", arguments.read)]
        .into_iter()
        .filter(|(_, runs)| *runs || is_whole)
    {
        let summary = Summary::of_threads(&mut workers, |worker| worker.run(name == "write"))?;
        result[name] = summary.to_json();
        if !arguments.json {
            summary.print(&format!(
                "{name} by {transport}{}",
                if result["staged"] == true { ", staged" } else { "" }
            ));
        }
    }
    for worker in workers.iter().filter(|_| is_whole) {
        (0..arguments.objects)
            .try_for_each(|object| client.delete(options::bucket_name(&arguments.bucket), &worker.key(object)))?;
    }
    result["unchecked_bytes"] = json!(workers.iter().map(|worker| worker.unchecked_bytes).sum::<u64>());
    let fallbacks: std::collections::BTreeSet<_> = workers.into_iter().flat_map(|worker| worker.fallbacks).collect();
    fallbacks
        .iter()
        .for_each(|reason| eprintln!("fell back to HTTP: {}", reason.replace(char::is_control, " ")));
    if arguments.json {
        result["fallbacks"] = json!(fallbacks);
        println!("{result}");
    }
    Ok(())
}
