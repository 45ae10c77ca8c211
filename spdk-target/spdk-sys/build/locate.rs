//! Finds SPDK: in `SPDK_DIR`, through pkg-config, or else the fallback that `scripts/setup.sh` builds.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The modules that Kantele links wherever SPDK has them.
const MODULES: &str = "bdev_malloc bdev_null bdev_aio bdev_uring bdev_nvme bdev_error bdev_delay bdev_split bdev_raid bdev_lvol \
    bdev_rbd sock_posix nvmf event_nvmf";
/// The lists of all such modules that an SPDK was built with, and the subsystems that serve bdevs to the kernel.
const MODULE_GROUPS: &str =
    "bdev_modules accel_modules sock_modules keyring_modules event_keyring event_nbd event_ublk";
/// What every installed SPDK must have.
const REQUIRED_PACKAGES: &str = "event event_bdev env_dpdk syslibs";

// 20.07 has no pkg-config files, so its libraries are listed here.
const FALLBACK_CORE: &str = "event event_bdev event_accel event_sock event_vmd app_rpc bdev_rpc log_rpc accel bdev blob blob_bdev \
    conf env_dpdk json jsonrpc log lvol notify nvme rdma rpc sock thread trace util vmd";
const FALLBACK_DPDK: &str = "eal mempool mempool_ring ring mbuf bus_pci pci kvargs telemetry";
const FALLBACK_SYSTEM: &str = "numa aio uring uuid crypto ibverbs rdmacm dl rt pthread m";
const FALLBACK_CEPH: &str = "rbd rados";

/// An SPDK that has been found.
pub struct Spdk {
    pub include_folders: Vec<PathBuf>,
    /// The flags that a C compiler would take to link it.
    pub libraries: Vec<String>,
    pub is_fallback: bool,
}

/// Finds SPDK, or says what to do about its absence.
pub fn locate() -> Result<Spdk, String> {
    if let Some(prefix) = variable("SPDK_DIR") {
        return match fallback(&prefix).or_else(|| installed(Some(&prefix))) {
            Some(spdk) => Ok(spdk),
            None => Err(format!(
                "SPDK_DIR is {}, which holds no built or installed SPDK",
                prefix.display()
            )),
        };
    }
    if let Some(spdk) = installed(None) {
        return Ok(spdk);
    }
    if let Some(cache) = cache_folder()
        && let Some(spdk) = fallback(&cache.join("kantele/spdk-20.07"))
    {
        return Ok(spdk);
    }
    Err("SPDK was not found. Run scripts/setup.sh, or set SPDK_DIR to an SPDK 25.09 or newer".into())
}

/// A path from the environment, whose change makes cargo look for SPDK again. An empty value counts as none.
fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn cache_folder() -> Option<PathBuf> {
    match variable("XDG_CACHE_HOME") {
        Some(cache) => Some(cache),
        None => Some(variable("HOME")?.join(".cache")),
    }
}

/// Asks pkg-config about SPDK's packages, whose names are given here without their `spdk_`.
struct PkgConfig {
    search_path: OsString,
}

impl PkgConfig {
    fn new(prefix: Option<&Path>) -> Option<Self> {
        let mut folders = Vec::new();
        if let Some(prefix) = prefix {
            // SPDK_DIR may be where SPDK was installed, or the source tree that it was built in.
            for folder in ["lib", "lib64", "build/lib"] {
                folders.push(prefix.join(folder).join("pkgconfig"));
            }
        }
        let inherited = variable("PKG_CONFIG_PATH").unwrap_or_default();
        folders.extend(env::split_paths(&inherited));
        let search_path = env::join_paths(folders).ok()?;
        Some(Self { search_path })
    }

    /// The words of the answer, or `None` if a package is missing.
    fn query(&self, option: &str, packages: &[&str]) -> Option<Vec<String>> {
        let output = Command::new("pkg-config")
            .env("PKG_CONFIG_PATH", &self.search_path)
            .arg(option)
            .args(packages.iter().map(|name| format!("spdk_{name}")))
            .output()
            .ok()?;
        if !output.status.success() {
            return None;
        }
        let answer = String::from_utf8_lossy(&output.stdout);
        Some(answer.split_whitespace().map(String::from).collect())
    }
}

/// A current SPDK that pkg-config knows, under `prefix` or in its usual places.
fn installed(prefix: Option<&Path>) -> Option<Spdk> {
    let pkg_config = PkgConfig::new(prefix)?;
    // Which modules there are depends on how SPDK was configured.
    let optional = MODULES.split_whitespace().chain(MODULE_GROUPS.split_whitespace());
    let exists = |package: &&str| pkg_config.query("--exists", &[package]).is_some();
    let mut packages: Vec<&str> = optional.filter(exists).collect();
    packages.extend(REQUIRED_PACKAGES.split_whitespace());

    let include_flags = pkg_config.query("--cflags-only-I", &packages)?;
    let include_folders = include_flags.iter().filter_map(|flag| flag.strip_prefix("-I"));
    Some(Spdk {
        include_folders: include_folders.map(PathBuf::from).collect(),
        libraries: pkg_config.query("--libs", &packages)?,
        is_fallback: false,
    })
}

/// The SPDK 20.07 that `scripts/setup.sh` has built in `prefix`.
fn fallback(prefix: &Path) -> Option<Spdk> {
    // The script writes this file when it has finished.
    let recipe = prefix.join("recipe");
    if !recipe.exists() {
        return None;
    }
    println!("cargo::rerun-if-changed={}", recipe.display());

    let mut libraries = vec![format!("-L{}", prefix.join("lib").display())];
    libraries.extend(library_flags("spdk_", MODULES));
    libraries.extend(library_flags("spdk_", FALLBACK_CORE));
    libraries.extend(library_flags("rte_", FALLBACK_DPDK));
    libraries.extend(library_flags("", FALLBACK_SYSTEM));
    let has_rbd = prefix.join("lib/libspdk_bdev_rbd.a").exists();
    if has_rbd {
        libraries.extend(library_flags("", FALLBACK_CEPH));
    } else {
        libraries.retain(|flag| flag != "-lspdk_bdev_rbd");
    }
    Some(Spdk {
        include_folders: vec![prefix.join("include")],
        libraries,
        is_fallback: true,
    })
}

fn library_flags(prefix: &str, names: &str) -> Vec<String> {
    names
        .split_whitespace()
        .map(|name| format!("-l{prefix}{name}"))
        .collect()
}
