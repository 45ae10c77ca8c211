//! `doctor`.

use anyhow::ensure;
use kantele_client::s3::{self, Client, Config, Transport};
use kantele_rdma::verbs::Device;
use rustix::process::{Resource, getrlimit};

use crate::{options, pattern};

/// Two parts, the second of an odd size.
const OBJECT_BYTES: usize = (6 << 20) + 12_345;
const PART_BYTES: usize = 5 << 20;
const MEMLOCK_BYTES_ADVISED: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// An existing bucket for the round trips (default: one is made, and deleted again)
    #[arg(long)]
    bucket: Option<String>,
    /// GPUs to make round trips with (default: the first, if there is one)
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    gpu: Vec<usize>,
    #[command(flatten)]
    rdma: options::Rdma,
}

fn say(verdict: &str, text: impl std::fmt::Display) {
    println!("{verdict:<7} {text}");
}

/// The dialects that this machine's devices allow.
fn check_devices() -> Vec<Transport> {
    let names = Device::names()
        .inspect_err(|cause| say("absent", cause))
        .unwrap_or_default();
    let mut dialects = Vec::new();
    for opened in names.iter().map(|name| Device::open(name, None)) {
        let Ok(device) = opened.inspect_err(|cause| say("warning", cause)) else {
            continue;
        };
        let (link, dc) = (
            if device.is_infiniband { "InfiniBand" } else { "RoCE" },
            if device.is_mlx5() { "RC and DC" } else { "RC only" },
        );
        say(
            "ok",
            format!("RDMA device {}, port {}: {link}, {dc}", device.name, device.port),
        );
        let Ok(port) = device.state().inspect_err(|cause| say("warning", cause)) else {
            continue;
        };
        say("ok", format!("  MTU {}", port.mtu_bytes));
        let gids: Vec<_> = port.gids.into_iter().filter(|gid| gid.is_routable).collect();
        gids.iter()
            .for_each(|gid| say("ok", format!("  GID {}: {}", gid.index, gid.address)));
        if gids.is_empty() {
            say(
                "warning",
                "  it has no RoCE v2 GID; give its network interface an address",
            );
        }
        dialects.extend(
            [Transport::Rc, Transport::Shim]
                .into_iter()
                .chain(device.is_mlx5().then_some(Transport::Dc)),
        );
    }
    if names.is_empty() {
        say("absent", "RDMA devices");
    }
    dialects
}

fn check_memlock() {
    match getrlimit(Resource::Memlock).current {
        Some(bytes) if bytes < MEMLOCK_BYTES_ADVISED => {
            say(
                "warning",
                format!(
                    "memlock limit: {} KiB, which bounds the memory that RDMA can use; raise ulimit -l",
                    bytes >> 10
                ),
            );
        }
        limit => say(
            "ok",
            format!(
                "memlock limit: {}",
                limit.map_or("none".into(), |bytes| format!("{} MiB", bytes >> 20))
            ),
        ),
    }
}

fn check_target(plain: &Client) -> anyhow::Result<()> {
    let mtus: Vec<_> = plain.target_mtus()?.iter().map(u32::to_string).collect();
    match &mtus[..] {
        [] => say(
            "absent",
            "the target names no RDMA MTU; has it been given a device, by s3_add_rdma_device?",
        ),
        [mtu] => say("ok", format!("the target's RDMA MTU: {mtu}")),
        _ => say(
            "warning",
            format!(
                "the target's RDMA MTUs differ: {}; DC needs equal ones",
                mtus.join(", ")
            ),
        ),
    }
    Ok(())
}

/// The download is compared with the upload, and so is what plain HTTP reads. Returns why the memory was staged.
fn round_trip(
    config: Config,
    plain: &Client,
    bucket: &str,
    key: &str,
    gpu: Option<usize>,
) -> anyhow::Result<Option<String>> {
    let (client, seed, mut data) = (Client::new(config)?, fastrand::u64(..), vec![0; OBJECT_BYTES]);
    let allocate = || {
        gpu.map_or_else(
            || client.allocate(OBJECT_BYTES),
            |gpu| client.allocate_on_gpu(gpu, OBJECT_BYTES),
        )
    };
    let mut source = allocate()?;
    pattern::fill(&mut data, seed);
    source.write(0, &data)?;
    client.put(bucket, key, &source, ..)?;
    let staging_reason = source.staging_reason();
    drop(source);
    for (reader, mut target) in [(&client, allocate()?), (plain, plain.allocate(OBJECT_BYTES)?)] {
        reader.get(bucket, key, 0, &mut target, ..)?;
        target.read(0, &mut data)?;
        ensure!(
            pattern::matches(&data, seed),
            "other bytes came back by {}",
            options::transport_name(reader.transport())
        );
    }
    Ok(staging_reason)
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let dialects = check_devices();
    check_memlock();
    let names = s3::gpu_names()
        .inspect_err(|cause| say("absent", cause))
        .unwrap_or_default();
    names
        .iter()
        .enumerate()
        .for_each(|(id, name)| say("ok", format!("GPU {id}: {name}")));
    let gpus = if arguments.gpu.is_empty() {
        (0..names.len().min(1)).collect()
    } else {
        arguments.gpu.clone()
    };

    let mut config = arguments.rdma.config()?;
    (config.transport, config.allows_fallback, config.part_bytes) = (Transport::Http, false, PART_BYTES);
    let (plain, name) = (
        Client::new(config.clone())?,
        format!("kantele-doctor-{:016x}", fastrand::u64(..)),
    );
    check_target(&plain)?;
    let bucket = arguments.bucket.as_deref().map_or(name.as_str(), options::bucket_name);
    arguments
        .bucket
        .is_none()
        .then(|| plain.create_bucket(bucket))
        .transpose()?;
    let mut failures = 0;
    let is_possible = |transport: &Transport| {
        matches!(transport, Transport::Http | Transport::SharedMemory) || dialects.contains(transport)
    };
    for (label, transport) in options::TRANSPORTS
        .into_iter()
        .filter(|(_, transport)| is_possible(transport))
    {
        config.transport = transport;
        for gpu in std::iter::once(None).chain(gpus.iter().copied().map(Some)) {
            let what = format!(
                "round trip by {label}, {}",
                gpu.map_or("host memory".into(), |gpu| format!("GPU {gpu}"))
            );
            match round_trip(config.clone(), &plain, bucket, &name, gpu) {
                Ok(None) => say("ok", what),
                Ok(Some(reason)) => say("ok", format!("{what} (staged through host memory): {reason}")),
                // The target has these two only if its operator wants them.
                Err(error)
                    if matches!(
                        (transport, error.downcast_ref()),
                        (Transport::SharedMemory | Transport::Shim, Some(s3::Error::Declined(_)))
                    ) =>
                {
                    say("absent", format!("{what}: {error}"));
                }
                Err(error) => {
                    say("FAILED", format!("{what}: {error}"));
                    failures += 1;
                }
            }
        }
    }
    plain.delete(bucket, &name)?;
    arguments
        .bucket
        .is_none()
        .then(|| plain.delete_bucket(bucket))
        .transpose()?;
    ensure!(failures == 0, "{failures} of the round trips failed");
    Ok(())
}
