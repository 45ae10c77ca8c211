//! Applies a JSON config by calling the target's own RPC server, as SPDK's loader does. Unlike that one, it names the
//! entry that failed, and behaves alike on every version of SPDK.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::Deserialize;
use serde_json::{Value, json};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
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
        let mut response =
            Value::deserialize(&mut serde_json::Deserializer::from_reader(std::io::BufReader::new(&self.0)))
                .context("SPDK did not answer")?;
        match response["error"]["message"].as_str() {
            Some(message) => Err(anyhow!(explain(message))),
            None => Ok(response["result"].take()),
        }
    }

    fn methods(&mut self, only_current: bool) -> anyhow::Result<Vec<String>> {
        Ok(serde_json::from_value(
            self.call("rpc_get_methods", Some(&json!({"current": only_current, "include_aliases": true})))?,
        )?)
    }
}

fn explain(message: &str) -> String {
    match message {
        "spdk_json_decode_object failed" | "Invalid parameters" => {
            "a parameter is unknown, missing or of the wrong type".into()
        }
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

    /// The name of the one that it creates.
    fn object_bdev(&self) -> Option<&Value> {
        self.parameter("/name").filter(|_| self.method == "bdev_object_create")
    }

    fn uses_bdev(&self, name: &Value) -> bool {
        ["/bdev_name", "/base_bdev", "/base_bdev_name", "/namespace/bdev_name"]
            .into_iter()
            .any(|pointer| self.parameter(pointer) == Some(name))
    }

    /// With the parameters that say what it is about. Others may be secrets.
    fn describe(&self) -> String {
        let named = ["/name", "/filename", "/base_bdev"].map(|pointer| self.parameter(pointer));
        let subject: Vec<String> = named.into_iter().flatten().map(Value::to_string).collect();
        format!(
            "{}: {}{}",
            self.place,
            self.method.escape_debug(),
            if subject.is_empty() { String::new() } else { format!(" ({})", subject.join(", ")) }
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
        if let Some(entry) = self.entries.iter().find(|entry| !known.contains(&entry.method) && !self.ignores_errors) {
            bail!(
                "{}: {} has no such method",
                entry.describe(),
                crate::spdk_version().replace("SPDK", "Kantele on SPDK")
            );
        }
        let (early, mut late): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|entry| allowed_early.contains(&entry.method));
        self.apply(&mut client, &early)?;
        if self.waits_for_rpc {
            while client.methods(true)?.iter().all(|method| method != "bdev_get_bdevs") {
                std::thread::sleep(10 * POLL_INTERVAL);
            }
        } else if client.call("framework_start_init", None).is_err() {
            bail!(
                "SPDK's subsystems could not start, as logged above; most often they ran out of memory, so {MORE_MEMORY}"
            );
        }
        // Wherever they stand, object bdevs wait for the store, and their users for them.
        let objects: Vec<_> = late.iter().filter_map(|entry| entry.object_bdev()).collect();
        late.sort_by_key(|entry| (objects.iter().any(|name| entry.uses_bdev(name)), entry.object_bdev().is_some()));
        self.apply(&mut client, &late)
    }

    fn apply(&self, client: &mut Client, entries: &[&ConfigEntry]) -> anyhow::Result<()> {
        let mut gone: Vec<&Value> = Vec::new();
        for entry in entries {
            if let Some(name) = gone.iter().find(|name| entry.uses_bdev(name)) {
                log::warn!("{} is left out, since its bdev {name} is", entry.describe());
                continue;
            }
            match client.call(&entry.method, entry.params.as_ref()).with_context(|| entry.describe()) {
                Err(error) if self.ignores_errors => log::warn!("{error:#}"),
                // Any S3 user can delete an object, and that must not keep the target from starting.
                Err(error) if entry.object_bdev().is_some() && entry.parameter("/etag").is_some() => {
                    log::warn!("an object bdev is left out: {error:#}");
                    gone.extend(entry.object_bdev());
                }
                result => drop(result?),
            }
        }
        Ok(())
    }
}
