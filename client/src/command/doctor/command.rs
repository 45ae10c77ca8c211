//! The arguments of `doctor`, and the order of its checks.

use anyhow::ensure;
use kantele_client::s3::{Client, Transport};

use super::machine::{check_gpus, check_memlock_limit, check_rdma_devices};
use super::round_trip::RoundTrips;
use super::verdict::Verdict;
use crate::options;

#[derive(clap::Args)]
pub struct DoctorArguments {
    /// An existing bucket for the round trips (default: one is made, and deleted again)
    #[arg(long)]
    bucket: Option<String>,
    /// GPUs to make round trips with (default: the first, if there is one)
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    gpu: Vec<usize>,
    #[command(flatten)]
    rdma: options::RdmaOptions,
}

fn check_target_mtus(client: &Client) -> anyhow::Result<()> {
    let mtus: Vec<String> = client.target_mtus()?.iter().map(u32::to_string).collect();
    match mtus.as_slice() {
        [] => Verdict::Absent.say("the target names no RDMA MTU; has it been given a device, by s3_add_rdma_device?"),
        [mtu] => Verdict::Ok.say(format!("the target's RDMA MTU: {mtu}")),
        several => {
            let listed = several.join(", ");
            Verdict::Warning.say(format!("the target's RDMA MTUs differ: {listed}; DC needs equal ones"));
        }
    }
    Ok(())
}

/// The memory that round trips are made with: the host's, which is `None`, and then that of each GPU to try.
fn memories_to_try(wanted_gpus: &[usize], gpu_count: usize) -> Vec<Option<usize>> {
    let mut memories = vec![None];
    memories.extend(wanted_gpus.iter().copied().map(Some));
    if wanted_gpus.is_empty() && gpu_count > 0 {
        memories.push(Some(0));
    }
    memories
}

/// Makes a round trip with each memory, by each transport that this machine allows. Returns how many have failed.
fn check_transports(round_trips: &RoundTrips<'_>, dialects: &[Transport], memories: &[Option<usize>]) -> usize {
    let mut failures = 0;
    for (_, transport) in Transport::NAMED {
        let needs_no_device = matches!(transport, Transport::Http | Transport::SharedMemory);
        if !needs_no_device && !dialects.contains(&transport) {
            continue;
        }
        for &gpu in memories {
            if round_trips.check(transport, gpu) == Verdict::Failed {
                failures += 1;
            }
        }
    }
    failures
}

pub fn run(arguments: &DoctorArguments, server: &options::ServerOptions) -> anyhow::Result<()> {
    let dialects = check_rdma_devices();
    check_memlock_limit();
    let gpu_count = check_gpus();

    let mut config = arguments.rdma.config(server)?;
    config.transport = Transport::Http;
    let http_client = Client::new(config.clone())?;
    check_target_mtus(&http_client)?;

    // The object has this name, and so has the bucket unless one is given.
    let own_name = format!("kantele-doctor-{:016x}", fastrand::u64(..));
    let bucket = match &arguments.bucket {
        Some(given) => options::bucket_name(given),
        None => &own_name,
    };
    let has_own_bucket = arguments.bucket.is_none();
    if has_own_bucket {
        http_client.create_bucket(bucket)?;
    }
    let round_trips = RoundTrips {
        config: &config,
        http_client: &http_client,
        bucket,
        key: &own_name,
    };
    let failures = check_transports(&round_trips, &dialects, &memories_to_try(&arguments.gpu, gpu_count));
    http_client.delete(bucket, &own_name)?;
    if has_own_bucket {
        http_client.delete_bucket(bucket)?;
    }
    ensure!(failures == 0, "{failures} of the round trips failed");
    Ok(())
}
