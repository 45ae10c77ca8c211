//! The order in which the entries of a config are called, and which failures end the start.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;
use s3_gateway::StateFile;

use super::failure::{Failure, MORE_MEMORY};
use super::rpc_client::RpcClient;
use crate::config_entry::{ConfigEntry, Stage};
use crate::spdk::{IS_FALLBACK, examine, spdk_version};
use crate::subsystems::{restore_options, restore_users};

/// How often to look whether the operator has started the subsystems.
const START_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Logical volumes appear a moment after the bdev that holds them, and SPDK 20.07 cannot say when.
const EXAMINE_TIME_MAX: Duration = Duration::from_secs(3);
const EXAMINE_INTERVAL: Duration = Duration::from_millis(200);
const FALLBACK_WARNING: &str = "this is a real drive, and SPDK 20.07 is only for trying Kantele out: it sends NVMe drives \
    no flushes, and gets no fixes. Build with SPDK 25.09 or newer for data that matters";

/// A config, and how to apply it.
pub struct Loader<'a> {
    pub socket: &'a Path,
    pub entries: &'a [ConfigEntry],
    /// Whether the operator calls `framework_start_init`, and not the loader.
    pub waits_for_rpc: bool,
    pub ignores_errors: bool,
}

impl Loader<'_> {
    /// Applies the early entries, starts the subsystems, and applies the rest with the state, if any. It blocks.
    pub fn run(&self, state: Option<StateFile>) -> anyhow::Result<()> {
        let mut client = RpcClient::connect(self.socket);
        if !self.ignores_errors {
            self.require_known_methods(&client.all_methods()?)?;
        }
        self.warn_of_real_drives();
        // Each stays shielded until the entry that exposes it has been applied.
        for name in self.entries.iter().flat_map(ConfigEntry::exposed_bdevs) {
            examine::shield(name);
        }

        let early_methods = client.current_methods()?;
        let is_early = |entry: &&ConfigEntry| early_methods.contains(&entry.method);
        let (early, late): (Vec<_>, Vec<_>) = self.entries.iter().partition(is_early);

        self.apply_in_order(&mut client, &early)?;
        self.start_subsystems(&mut client)?;
        let is_in_cluster = late.iter().any(|entry| entry.joins_cluster());
        if state.is_none() && !is_in_cluster {
            return self.apply_late(&mut client, &late);
        }

        // Neither a store nor a client may meet a setting of the config that the state or the cluster overrules.
        let of_stage = |stage| Vec::from_iter(late.iter().copied().filter(|entry| entry.stage(is_in_cluster) == stage));
        self.apply_in_order(&mut client, &of_stage(Stage::Options))?;
        let state = state.map(restore_options).transpose()?;
        self.apply_late(&mut client, &of_stage(Stage::Main))?;
        state.map(restore_users).transpose()?;
        self.apply_in_order(&mut client, &of_stage(Stage::Cluster))?;
        // The other targets send a shard's requests as soon as it is open.
        self.apply_in_order(&mut client, &of_stage(Stage::Listeners))?;
        self.apply_in_order(&mut client, &of_stage(Stage::Shards))
    }

    fn apply_late(&self, client: &mut RpcClient, entries: &[&ConfigEntry]) -> anyhow::Result<()> {
        // Object bdevs need the store, and others need them, so such a config is taken as a whole.
        if entries.iter().any(|entry| entry.creates_object_bdev()) {
            self.apply_together(client, entries)
        } else {
            self.apply_in_order(client, entries)
        }
    }

    fn require_known_methods(&self, known: &[String]) -> anyhow::Result<()> {
        for entry in self.entries {
            if !known.contains(&entry.method) {
                bail!("{}: Kantele on {} has no such method", entry.describe(), spdk_version());
            }
        }
        Ok(())
    }

    fn warn_of_real_drives(&self) {
        if IS_FALLBACK && let Some(entry) = self.entries.iter().find(|entry| entry.names_drive()) {
            log::warn!("{}: {FALLBACK_WARNING}", entry.describe());
        }
    }

    /// Starts the subsystems, or waits until the operator has.
    fn start_subsystems(&self, client: &mut RpcClient) -> anyhow::Result<()> {
        if self.waits_for_rpc {
            // Any method that needs the subsystems would do as the sign.
            let sign_of_start = String::from("bdev_get_bdevs");
            while !client.current_methods()?.contains(&sign_of_start) {
                std::thread::sleep(START_POLL_INTERVAL);
            }
        } else if client.call("framework_start_init", None).is_err() {
            bail!(
                "SPDK's subsystems could not start, as logged above; most often they ran out of memory, so {MORE_MEMORY}"
            );
        }
        Ok(())
    }

    fn apply_in_order(&self, client: &mut RpcClient, entries: &[&ConfigEntry]) -> anyhow::Result<()> {
        for entry in entries {
            self.apply_together(client, &[entry])?;
        }
        Ok(())
    }

    /// Applies entries in whichever order lets them succeed, and fails unless those that are left may be left out.
    fn apply_together(&self, client: &mut RpcClient, entries: &[&ConfigEntry]) -> anyhow::Result<()> {
        let mut failures = call_until_settled(client, entries);
        failures.sort_by_key(|failure| rank_as_cause(failure.entry));

        let mut is_an_object_gone = false;
        for failure in failures {
            // Any S3 user can delete an object, and that must not keep a saved config from starting.
            let is_own_object_gone = failure.entry.names_object_version();
            let follows_from_gone_object = is_an_object_gone && failure.may_lack_bdev();
            let may_be_left_out = is_own_object_gone || follows_from_gone_object || self.ignores_errors;
            if !may_be_left_out {
                bail!("{}: {}", failure.entry.describe(), failure.explain());
            }
            log::warn!("{} is left out: {}", failure.entry.describe(), failure.explain());
            is_an_object_gone |= is_own_object_gone;
        }
        Ok(())
    }
}

/// Puts a cause before its consequences: object bdevs need the store, and other entries need object bdevs.
fn rank_as_cause(entry: &ConfigEntry) -> u8 {
    if entry.is_for_gateway() {
        0
    } else if entry.creates_object_bdev() {
        1
    } else {
        2
    }
}

/// Calls the entries, and those that have failed again, for as long as others succeed or a bdev may yet appear.
fn call_until_settled<'a>(client: &mut RpcClient, entries: &[&'a ConfigEntry]) -> Vec<Failure<'a>> {
    let awaits_bdev = |failure: &Failure<'_>| failure.entry.names_bdev() && failure.may_lack_bdev();
    let mut pending = entries.to_vec();
    let mut last_success = Instant::now();
    loop {
        let failures = call_each(client, &pending);
        if failures.len() < pending.len() {
            last_success = Instant::now();
        } else if failures.iter().any(awaits_bdev) && last_success.elapsed() < EXAMINE_TIME_MAX {
            std::thread::sleep(EXAMINE_INTERVAL);
        } else {
            return failures;
        }
        pending = failures.iter().map(|failure| failure.entry).collect();
    }
}

fn call_each<'a>(client: &mut RpcClient, entries: &[&'a ConfigEntry]) -> Vec<Failure<'a>> {
    let mut failures = Vec::new();
    for entry in entries {
        if let Err(error) = client.call(&entry.method, entry.params.as_ref()) {
            failures.push(Failure::new(entry, &error));
            continue;
        }
        // A raid that is created before its members gets them by examining them.
        for name in entry.exposed_bdevs() {
            examine::unshield(name);
        }
    }
    failures
}
