//! Applies a JSON config by calling the target's own RPC server, as SPDK's loader does. Unlike that one, it names the
//! entry that failed, and behaves alike on every version of SPDK.

use std::io::Write;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::spdk::{IS_FALLBACK, examine};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Logical volumes appear a moment after the bdev that holds them, and SPDK 20.07 cannot say when.
const EXAMINE_TIME_MAX: Duration = Duration::from_secs(3);
const EXAMINE_INTERVAL: Duration = Duration::from_millis(200);
const BAD_PARAMETERS: &str =
    "a parameter is unknown, missing or of the wrong type, or SPDK has logged why it is refused";
const FALLBACK_WARNING: &str = "this is a real drive, and SPDK 20.07 is only for trying Kantele out: it sends NVMe drives \
    no flushes, and gets no fixes. Build with SPDK 25.09 or newer for data that matters";
const MORE_MEMORY: &str = "give the target more memory with -s";

pub struct ConfigEntry {
    /// The file and the line.
    pub place: String,
    pub method: String,
    pub params: Option<Value>,
}

struct Client(UnixStream);

impl Client {
    /// Waits for SPDK to start. If it never does, the process ends.
    fn connect(socket: &Path) -> Self {
        loop {
            match UnixStream::connect(socket) {
                Ok(stream) => return Self(stream),
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn call(&mut self, method: &str, params: Option<&Value>) -> anyhow::Result<Value> {
        let mut request = json!({"jsonrpc": "2.0", "id": 1, "method": method});
        // SPDK's methods that take no parameters refuse even an empty set.
        if let Some(params) = params.filter(|params| params.as_object().is_none_or(|fields| !fields.is_empty())) {
            request["params"] = params.clone();
        }
        self.0.write_all(request.to_string().as_bytes())?;
        let mut response = Value::deserialize(&mut serde_json::Deserializer::from_reader(std::io::BufReader::new(
            &self.0,
        )))
        .context("SPDK did not answer")?;
        match response["error"]["message"].as_str() {
            Some(message) => Err(anyhow!(explain(message))),
            None => Ok(response["result"].take()),
        }
    }

    fn methods(&mut self, only_current: bool) -> anyhow::Result<Vec<String>> {
        Ok(serde_json::from_value(self.call(
            "rpc_get_methods",
            Some(&json!({"current": only_current, "include_aliases": true})),
        )?)?)
    }
}

fn explain(message: &str) -> String {
    match message {
        "spdk_json_decode_object failed" | "Invalid parameters" => BAD_PARAMETERS.into(),
        // The kernel reports the memlock limit as a lack of memory, and that message has advice of its own.
        _ if message.contains("memlock") => message.into(),
        _ if message.contains("Cannot allocate memory") || message.contains("out of memory") => {
            format!("{message}; {MORE_MEMORY}")
        }
        _ => message.into(),
    }
}

impl ConfigEntry {
    fn parameter(&self, pointer: &str) -> Option<&Value> {
        self.params.as_ref()?.pointer(pointer)
    }

    fn names_bdev(&self) -> bool {
        ["/bdev_name", "/bdev_names", "/namespace/bdev_name"]
            .into_iter()
            .any(|pointer| self.parameter(pointer).is_some())
    }

    /// The bdevs whose first blocks this entry lets clients write to, directly or through the bdev that it creates.
    fn exposed_bdevs(&self) -> Vec<&str> {
        let is_set = |pointer| self.parameter(pointer).is_some_and(|value| *value == true);
        let pointer = match self.method.as_str() {
            "gusli_create_export" if !is_set("/read_only") => "/bdev_name",
            "nvmf_subsystem_add_ns" => "/namespace/bdev_name",
            "bdev_split_create" => "/base_bdev",
            "bdev_error_create" => "/base_name",
            "bdev_delay_create" | "bdev_passthru_create" | "bdev_crypto_create" => "/base_bdev_name",
            "bdev_raid_create" if !is_set("/superblock") => "/base_bdevs",
            _ => return Vec::new(),
        };
        let Some(named) = self.parameter(pointer) else {
            return Vec::new();
        };
        named
            .as_array()
            .map_or(std::slice::from_ref(named), Vec::as_slice)
            .iter()
            .filter_map(Value::as_str)
            .collect()
    }

    fn names_drive(&self) -> bool {
        let file = self
            .parameter("/filename")
            .and_then(Value::as_str)
            .and_then(|path| std::fs::metadata(path).ok());
        self.method == "bdev_nvme_attach_controller" || file.is_some_and(|file| file.file_type().is_block_device())
    }

    fn creates_object_bdev(&self) -> bool {
        self.method == "bdev_object_create"
    }

    /// With the parameters that say what it is about. Others may be secrets.
    fn describe(&self) -> String {
        let named = ["/name", "/filename", "/base_bdev"].map(|pointer| self.parameter(pointer));
        let subject: Vec<String> = named.into_iter().flatten().map(Value::to_string).collect();
        format!(
            "{}: {}{}",
            self.place,
            self.method.escape_debug(),
            if subject.is_empty() {
                String::new()
            } else {
                format!(" ({})", subject.join(", "))
            }
        )
    }
}

pub struct Loader<'a> {
    pub socket: &'a Path,
    pub entries: &'a [ConfigEntry],
    /// The operator calls `framework_start_init`.
    pub waits_for_rpc: bool,
    pub ignores_errors: bool,
}

impl Loader<'_> {
    pub fn run(&self) -> anyhow::Result<()> {
        let mut client = Client::connect(self.socket);
        let (known, allowed_early) = (client.methods(false)?, client.methods(true)?);
        if let Some(entry) = self
            .entries
            .iter()
            .find(|entry| !known.contains(&entry.method) && !self.ignores_errors)
        {
            bail!(
                "{}: {} has no such method",
                entry.describe(),
                crate::spdk_version().replace("SPDK", "Kantele on SPDK")
            );
        }
        if let Some(entry) = self.entries.iter().find(|entry| IS_FALLBACK && entry.names_drive()) {
            log::warn!("{}: {FALLBACK_WARNING}", entry.describe());
        }
        self.entries
            .iter()
            .flat_map(ConfigEntry::exposed_bdevs)
            .for_each(examine::shield);
        let (early, late): (Vec<_>, Vec<_>) = self
            .entries
            .iter()
            .partition(|entry| allowed_early.contains(&entry.method));
        early.chunks(1).try_for_each(|entry| self.apply(&mut client, entry))?;
        if self.waits_for_rpc {
            while client.methods(true)?.iter().all(|method| method != "bdev_get_bdevs") {
                std::thread::sleep(10 * POLL_INTERVAL);
            }
        } else if client.call("framework_start_init", None).is_err() {
            bail!(
                "SPDK's subsystems could not start, as logged above; most often they ran out of memory, so {MORE_MEMORY}"
            );
        }
        // Object bdevs need the store, and others need them, so such a config is taken as a whole.
        let together = if late.iter().any(|entry| entry.creates_object_bdev()) {
            late.len()
        } else {
            1
        };
        late.chunks(together)
            .try_for_each(|entries| self.apply(&mut client, entries))
    }

    fn apply(&self, client: &mut Client, entries: &[&ConfigEntry]) -> anyhow::Result<()> {
        let mut failures = call_until_settled(client, entries);
        // The cause goes before its consequences.
        failures.sort_by_key(|(entry, _)| (!entry.method.starts_with("s3_"), !entry.creates_object_bdev()));
        let mut lacks_object = false;
        for (entry, error) in failures {
            // Any S3 user can delete an object, and that must not keep a saved config from starting.
            let is_version_gone = entry.creates_object_bdev() && entry.parameter("/etag").is_some();
            lacks_object |= is_version_gone;
            if !(is_version_gone || (lacks_object && lacks_bdev(&error)) || self.ignores_errors) {
                return Err(error.context(entry.describe()));
            }
            log::warn!("{} is left out: {error}", entry.describe());
        }
        Ok(())
    }
}

/// As Kantele and SPDK's modules put it. The NVMe-oF target gives no reason.
fn lacks_bdev(error: &anyhow::Error) -> bool {
    let message = error.to_string();
    (message.starts_with("bdev ") && message.ends_with("does not exist"))
        || message.contains("No such device")
        || message.contains(BAD_PARAMETERS)
}

/// Calls those that have failed again, for as long as others succeed or a bdev may yet appear.
fn call_until_settled<'a>(client: &mut Client, entries: &[&'a ConfigEntry]) -> Vec<(&'a ConfigEntry, anyhow::Error)> {
    let (mut pending, mut last_success) = (entries.to_vec(), Instant::now());
    loop {
        let call = |entry: &&'a ConfigEntry| match client.call(&entry.method, entry.params.as_ref()) {
            Ok(_) => {
                // A raid that is created before its members gets them by examining them.
                entry.exposed_bdevs().into_iter().for_each(examine::unshield);
                None
            }
            Err(error) => Some((*entry, error)),
        };
        let failures: Vec<_> = pending.iter().filter_map(call).collect();
        let may_appear = |(entry, error): &(&ConfigEntry, _)| entry.names_bdev() && lacks_bdev(error);
        if failures.len() < pending.len() {
            last_success = Instant::now();
        } else if failures.iter().any(may_appear) && last_success.elapsed() < EXAMINE_TIME_MAX {
            std::thread::sleep(EXAMINE_INTERVAL);
        } else {
            return failures;
        }
        pending = failures.into_iter().map(|(entry, _)| entry).collect();
    }
}
