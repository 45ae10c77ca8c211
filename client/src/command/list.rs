//! `ls` and `du`.

use std::time::SystemTime;

use anyhow::ensure;
use indicatif::HumanBytes;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use kantele_client::s3::{Client, ListedObject};
use serde_json::json;

use crate::options::ServerOptions;
use crate::place::Object;
use crate::terminal::{harmless, print};
use crate::tree::pages;

#[derive(clap::Args)]
pub struct Format {
    /// Give sizes in KiB, MiB and so on
    #[arg(short = 'H', long)]
    human_readable: bool,
    /// Print a line of JSON for each entry
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ListArguments {
    /// s3://BUCKET/PREFIX, where the prefix is any start of a key (default: list the buckets)
    prefix: Option<String>,
    /// List every key under the prefix, in full
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// End with the number of objects, and their size
    #[arg(long)]
    summarize: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct UsageArguments {
    /// s3://BUCKET/PREFIX, where the prefix is any start of a key (default: each bucket)
    #[arg(value_name = "PREFIX")]
    prefixes: Vec<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Default)]
struct Usage {
    objects: u64,
    bytes: u64,
}

impl Usage {
    fn add(&mut self, objects: &[ListedObject]) {
        for object in objects {
            self.objects += 1;
            self.bytes = self.bytes.saturating_add(object.bytes);
        }
    }
}

fn timestamp(time: SystemTime) -> Timestamp {
    Timestamp::try_from(time).expect("the listing has read it as one")
}

/// As `aws s3 ls` gives it: in the local zone.
fn local_time(time: SystemTime, zone: &TimeZone) -> String {
    zone.to_datetime(timestamp(time)).strftime("%F %T").to_string()
}

impl Format {
    fn size(&self, bytes: u64) -> String {
        if self.human_readable {
            HumanBytes(bytes).to_string()
        } else {
            bytes.to_string()
        }
    }
}

pub fn list(arguments: &ListArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let client = server.plain_client()?;
    let prefix = Object::parse(arguments.prefix.as_deref().unwrap_or_default());
    if prefix.bucket.is_empty() && prefix.key.is_empty() {
        return list_buckets(&client, &arguments.format);
    }
    list_objects(&client, &prefix, arguments)
}

fn list_buckets(client: &Client, format: &Format) -> anyhow::Result<()> {
    let zone = TimeZone::system();
    for bucket in client.describe_buckets()? {
        let line = if format.json {
            let created = bucket.created.map(|time| timestamp(time).to_string());
            json!({"bucket": bucket.name, "created": created}).to_string()
        } else {
            let created = bucket.created.map(|time| local_time(time, &zone));
            format!("{:19} {}", created.unwrap_or_default(), harmless(bucket.name))
        };
        print(line + "\n")?;
    }
    Ok(())
}

fn list_objects(client: &Client, prefix: &Object, arguments: &ListArguments) -> anyhow::Result<()> {
    let format = &arguments.format;
    let zone = TimeZone::system();
    let (delimiter, folder) = match prefix.key.rfind('/') {
        _ if arguments.recursive => ("", ""),
        Some(slash) => ("/", &prefix.key[..=slash]),
        None => ("/", ""),
    };
    let shown = |key: &str| harmless(key.strip_prefix(folder).unwrap_or(key));
    let mut usage = Usage::default();
    let mut has_found_any = false;
    for page in pages(client, prefix, delimiter) {
        let page = page?;
        let mut lines = Vec::new();
        for inner in &page.prefixes {
            lines.push(if format.json {
                json!({"prefix": inner}).to_string()
            } else {
                format!("{:>30} {}", "PRE", shown(inner))
            });
        }
        for object in &page.objects {
            lines.push(if format.json {
                let modified = timestamp(object.modified).to_string();
                json!({"key": object.key, "bytes": object.bytes, "etag": object.etag, "modified": modified}).to_string()
            } else {
                let modified = local_time(object.modified, &zone);
                format!("{modified} {:>10} {}", format.size(object.bytes), shown(&object.key))
            });
        }
        if !lines.is_empty() {
            has_found_any = true;
            print(lines.join("\n") + "\n")?;
        }
        usage.add(&page.objects);
    }

    let Usage { objects, bytes } = usage;
    if arguments.summarize && format.json {
        print(format!("{}\n", json!({"objects": objects, "bytes": bytes})))?;
    } else if arguments.summarize {
        print(format!(
            "\nTotal Objects: {objects}\n   Total Size: {}\n",
            format.size(bytes)
        ))?;
    }
    // Scripts use the status to ask whether a key exists.
    ensure!(has_found_any || prefix.key.is_empty(), "no key starts with {prefix}");
    Ok(())
}

pub fn usage(arguments: &UsageArguments, server: &ServerOptions) -> anyhow::Result<()> {
    let client = server.plain_client()?;
    let prefixes = if arguments.prefixes.is_empty() {
        &client.list_buckets()?
    } else {
        &arguments.prefixes
    };
    for prefix in prefixes.iter().map(|text| Object::parse(text)) {
        let mut usage = Usage::default();
        for page in pages(&client, &prefix, "") {
            usage.add(&page?.objects);
        }
        let Usage { objects, bytes } = usage;
        let line = if arguments.format.json {
            json!({"prefix": prefix.to_string(), "objects": objects, "bytes": bytes}).to_string()
        } else {
            format!(
                "{}\t{objects} objects\t{}",
                arguments.format.size(bytes),
                harmless(&prefix)
            )
        };
        print(line + "\n")?;
    }
    Ok(())
}
