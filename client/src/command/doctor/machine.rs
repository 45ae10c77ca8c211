//! What this machine has: RDMA devices, a memlock limit, and GPUs.

use kantele_client::s3::{self, Transport};
use kantele_verbs::Device;
use rustix::process::{Resource, getrlimit};

use super::verdict::Verdict;

const MEMLOCK_BYTES_ADVISED: u64 = 1 << 30;

/// Describes each RDMA device, and returns the dialects that the devices allow.
pub fn check_rdma_devices() -> Vec<Transport> {
    let names = Device::names().unwrap_or_else(|cause| {
        Verdict::Absent.say(cause);
        Vec::new()
    });
    if names.is_empty() {
        Verdict::Absent.say("RDMA devices");
    }
    let mut dialects = Vec::new();
    for name in names {
        match check_rdma_device(&name) {
            Ok(allowed) => dialects.extend(allowed),
            Err(cause) => Verdict::Warning.say(cause),
        }
    }
    dialects
}

/// Describes one RDMA device, and returns the dialects that it allows.
fn check_rdma_device(name: &str) -> anyhow::Result<Vec<Transport>> {
    let device = Device::open(name, None)?;
    let link = if device.is_infiniband { "InfiniBand" } else { "RoCE" };
    let kinds = if device.is_mlx5() { "RC and DC" } else { "RC only" };
    Verdict::Ok.say(format!(
        "RDMA device {}, port {}: {link}, {kinds}",
        device.name, device.port
    ));

    let port = device.state()?;
    Verdict::Ok.say(format!("  MTU {}", port.mtu_bytes));
    let routable_gids: Vec<_> = port.gids.iter().filter(|gid| gid.is_routable).collect();
    for gid in &routable_gids {
        Verdict::Ok.say(format!("  GID {}: {}", gid.index, gid.address));
    }
    if routable_gids.is_empty() {
        Verdict::Warning.say("  it has no RoCE v2 GID; give its network interface an address");
    }

    let mut dialects = vec![Transport::Rc, Transport::Shim];
    if device.is_mlx5() {
        dialects.push(Transport::Dc);
    }
    Ok(dialects)
}

pub fn check_memlock_limit() {
    match getrlimit(Resource::Memlock).current {
        None => Verdict::Ok.say("memlock limit: none"),
        Some(bytes) if bytes >= MEMLOCK_BYTES_ADVISED => Verdict::Ok.say(format!("memlock limit: {} MiB", bytes >> 20)),
        Some(bytes) => Verdict::Warning.say(format!(
            "memlock limit: {} KiB, which bounds the memory that RDMA can use; raise ulimit -l",
            bytes >> 10
        )),
    }
}

/// Names each GPU, and returns how many there are.
pub fn check_gpus() -> usize {
    let names = s3::gpu_names().unwrap_or_else(|cause| {
        Verdict::Absent.say(cause);
        Vec::new()
    });
    for (id, name) in names.iter().enumerate() {
        Verdict::Ok.say(format!("GPU {id}: {name}"));
    }
    names.len()
}
