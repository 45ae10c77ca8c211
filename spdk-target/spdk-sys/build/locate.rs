//! Finds SPDK: in `SPDK_DIR`, through pkg-config, or else the fallback that `scripts/setup.sh` builds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const MODULES: &str = "bdev_malloc bdev_null bdev_aio bdev_uring bdev_nvme bdev_error bdev_delay bdev_split bdev_raid bdev_lvol \
    bdev_rbd sock_posix nvmf event_nvmf";
/// The lists of all such modules that an SPDK was built with, and the subsystems that serve bdevs to the kernel.
const MODULE_GROUPS: &str =
    "bdev_modules accel_modules sock_modules keyring_modules event_keyring event_nbd event_ublk";
/// 20.07 has no pkg-config files.
const FALLBACK_CORE: &str = "event event_bdev event_accel event_sock event_vmd app_rpc bdev_rpc log_rpc accel bdev blob blob_bdev \
    conf env_dpdk json jsonrpc log lvol notify nvme rdma rpc sock thread trace util vmd";
const FALLBACK_DPDK: &str = "eal mempool mempool_ring ring mbuf bus_pci pci kvargs telemetry";
const FALLBACK_SYSTEM: &str = "numa aio uring uuid crypto ibverbs rdmacm dl rt pthread m";

pub struct Spdk {
    pub include_folders: Vec<PathBuf>,
    /// As for a C compiler.
    pub libraries: Vec<String>,
    pub is_fallback: bool,
}

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn installed(prefix: Option<&Path>) -> Option<Spdk> {
    // SPDK_DIR may be where SPDK was installed, or the source tree that it was built in.
    let own = prefix
        .iter()
        .flat_map(|prefix| ["lib", "lib64", "build/lib"].map(|folder| prefix.join(folder).join("pkgconfig")));
    let inherited = variable("PKG_CONFIG_PATH").unwrap_or_default();
    let path = env::join_paths(own.chain(env::split_paths(&inherited))).ok()?;
    let query = |option: &str, packages: &[String]| {
        let output = Command::new("pkg-config")
            .env("PKG_CONFIG_PATH", &path)
            .arg(option)
            .args(packages)
            .output()
            .ok()?;
        output.status.success().then(|| {
            String::from_utf8_lossy(&output.stdout)
                .split_whitespace()
                .map(String::from)
                .collect::<Vec<_>>()
        })
    };
    let package = |name: &str| format!("spdk_{name}");
    // Which modules there are depends on how SPDK was configured.
    let modules = MODULES
        .split(' ')
        .chain(MODULE_GROUPS.split(' '))
        .map(package)
        .filter(|module| query("--exists", std::slice::from_ref(module)).is_some());
    let packages: Vec<_> = modules
        .chain(["event", "event_bdev", "env_dpdk", "syslibs"].map(package))
        .collect();
    let includes = query("--cflags-only-I", &packages)?
        .into_iter()
        .map(|flag| PathBuf::from(&flag[2..]));
    Some(Spdk {
        include_folders: includes.collect(),
        libraries: query("--libs", &packages)?,
        is_fallback: false,
    })
}

fn fallback(prefix: &Path) -> Option<Spdk> {
    let named = |prefix: &'static str, names: &'static str| {
        names.split_whitespace().map(move |name| format!("-l{prefix}{name}"))
    };
    let has_rbd = prefix.join("lib/libspdk_bdev_rbd.a").exists();
    let libraries = [
        ("spdk_", MODULES),
        ("spdk_", FALLBACK_CORE),
        ("rte_", FALLBACK_DPDK),
        ("", FALLBACK_SYSTEM),
        ("", "rbd rados"),
    ];
    let libraries = libraries.into_iter().flat_map(|(prefix, names)| named(prefix, names));
    let libraries = libraries.filter(|flag| has_rbd || !(flag.ends_with("rbd") || flag.ends_with("rados")));
    prefix.join("recipe").exists().then(|| {
        println!("cargo::rerun-if-changed={}", prefix.join("recipe").display());
        let libraries = std::iter::once(format!("-L{}", prefix.join("lib").display()))
            .chain(libraries)
            .collect();
        Spdk {
            include_folders: vec![prefix.join("include")],
            libraries,
            is_fallback: true,
        }
    })
}

pub fn locate() -> Result<Spdk, String> {
    if let Some(prefix) = variable("SPDK_DIR") {
        let found = fallback(&prefix).or_else(|| installed(Some(&prefix)));
        return found.ok_or_else(|| {
            format!(
                "SPDK_DIR is {}, which holds no built or installed SPDK",
                prefix.display()
            )
        });
    }
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    installed(None)
        .or_else(|| fallback(&cache?.join("kantele/spdk-20.07")))
        .ok_or_else(|| "SPDK was not found. Run scripts/setup.sh, or set SPDK_DIR to an SPDK 25.09 or newer".into())
}
