//! One call in a config, and what the loader needs to know of its meaning.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use s3_gateway::StateFile;
use serde_json::Value;

/// One RPC call in a config.
pub struct ConfigEntry {
    /// The file and the line.
    pub place: String,
    pub method: String,
    pub params: Option<Value>,
}

/// When an entry is applied, in a start with a state or a cluster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Options,
    Main,
    Cluster,
    Listeners,
    Shards,
}

impl ConfigEntry {
    pub(crate) fn joins_cluster(&self) -> bool {
        self.method == "s3_join_cluster"
    }

    pub(crate) fn stage(&self, is_in_cluster: bool) -> Stage {
        match self.method.as_str() {
            "s3_set_options" => Stage::Options,
            "s3_join_cluster" => Stage::Cluster,
            "s3_add_listener" | "s3_remove_listener" => Stage::Listeners,
            "s3_add_shard" | "s3_set_bucket" if is_in_cluster => Stage::Shards,
            _ => Stage::Main,
        }
    }

    /// Lets an entry do without a secret's file that has gone, if the state is going to overrule its key anyway.
    pub(crate) fn excuse_secret_file(&mut self, state: &StateFile) {
        let text_at = |pointer| self.parameter(pointer).and_then(Value::as_str);
        let is_overruled = text_at("/access_key").is_some_and(|key| state.overrules_key(key));
        let is_gone = text_at("/secret_key_file").is_some_and(|path| !Path::new(path).exists());
        if is_overruled
            && is_gone
            && let Some(Value::Object(params)) = &mut self.params
        {
            params.remove("secret_key_file");
            // Nobody can sign with this: no listener starts before the state has replaced it.
            params.insert("secret_key".into(), "overruled".into());
        }
    }

    /// The parameter at a JSON pointer, such as `/name`.
    fn parameter(&self, pointer: &str) -> Option<&Value> {
        self.params.as_ref()?.pointer(pointer)
    }

    fn is_set(&self, pointer: &str) -> bool {
        self.parameter(pointer) == Some(&Value::Bool(true))
    }

    /// Whether this entry serves a bdev, which may not have been found yet.
    pub(crate) fn names_bdev(&self) -> bool {
        let pointers = ["/bdev_name", "/bdev_names", "/namespace/bdev_name"];
        pointers.iter().any(|pointer| self.parameter(pointer).is_some())
    }

    /// The bdevs whose first blocks this entry lets clients write to, directly or through the bdev that it creates.
    pub(crate) fn exposed_bdevs(&self) -> Vec<&str> {
        let pointer = match self.method.as_str() {
            "gusli_create_export" if !self.is_set("/read_only") => "/bdev_name",
            "nbd_start_disk" | "ublk_start_disk" => "/bdev_name",
            "nvmf_subsystem_add_ns" => "/namespace/bdev_name",
            "bdev_split_create" => "/base_bdev",
            "bdev_error_create" => "/base_name",
            "bdev_delay_create" | "bdev_passthru_create" | "bdev_crypto_create" => "/base_bdev_name",
            "bdev_raid_create" if !self.is_set("/superblock") => "/base_bdevs",
            _ => return Vec::new(),
        };
        match self.parameter(pointer) {
            Some(Value::String(name)) => vec![name],
            Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether this entry makes a bdev of an NVMe controller or of a block device.
    pub(crate) fn names_drive(&self) -> bool {
        if self.method == "bdev_nvme_attach_controller" {
            return true;
        }
        let Some(Value::String(path)) = self.parameter("/filename") else {
            return false;
        };
        std::fs::metadata(path).is_ok_and(|file| file.file_type().is_block_device())
    }

    pub(crate) fn is_for_gateway(&self) -> bool {
        self.method.starts_with("s3_")
    }

    /// Whether this entry has the kernel pin memory, which counts against the memlock limit.
    pub(crate) fn pins_memory(&self) -> bool {
        self.method == "s3_add_rdma_device"
    }

    pub(crate) fn creates_object_bdev(&self) -> bool {
        self.method == "bdev_object_create"
    }

    /// Whether this entry presents one certain version of an object, as the entries of a saved config do.
    pub(crate) fn names_object_version(&self) -> bool {
        self.creates_object_bdev() && self.parameter("/etag").is_some()
    }

    /// Lists the parameters for a message. Texts are left out, since any of them may be a secret under a misspelt name.
    pub(crate) fn outline_parameters(&self) -> String {
        self.params.as_ref().map_or("no parameters".into(), outline)
    }

    /// Names the entry for a message, with the parameters that say what it is about. Others may be secrets.
    pub(crate) fn describe(&self) -> String {
        let mut description = format!("{}: {}", self.place, self.method.escape_debug());
        let subjects: Vec<String> = ["/name", "/filename", "/base_bdev"]
            .iter()
            .filter_map(|pointer| self.parameter(pointer))
            .map(Value::to_string)
            .collect();
        if !subjects.is_empty() {
            description += &format!(" ({})", subjects.join(", "));
        }
        description
    }
}

/// JSON, with an ellipsis for each text and each list.
fn outline(value: &Value) -> String {
    match value {
        Value::String(_) => "\"...\"".into(),
        Value::Array(_) => "[...]".into(),
        Value::Object(fields) => {
            let outline_field = |(name, value)| format!("{name:?}: {}", outline(value));
            let fields: Vec<String> = fields.iter().map(outline_field).collect();
            format!("{{{}}}", fields.join(", "))
        }
        plain => plain.to_string(),
    }
}
