//! Why an entry of the config has failed, and what to tell the operator.

use super::rpc_client::CallError;
use crate::config_entry::ConfigEntry;

pub const MORE_MEMORY: &str = "give the target more memory with -s";
const BAD_PARAMETERS: &str =
    "a parameter is unknown, missing or of the wrong type, or SPDK has logged why it is refused";
const METHODS_PAGE: &str = "https://spdk.io/doc/jsonrpc.html";

/// The reasons on which the loader acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    /// SPDK's way of giving no reason.
    BadParameters,
    MissingBdev,
    /// SPDK's own heap is too small.
    OutOfMemory,
    Other,
}

impl Cause {
    /// The one place that reads the text of an answer, as Kantele and SPDK's modules put it.
    fn of(entry: &ConfigEntry, message: &str) -> Self {
        let is_bdev_missing = message.starts_with("bdev ") && message.ends_with("does not exist");
        // The kernel reports the memlock limit as a lack of memory, and that message has advice of its own.
        let is_heap_errno = message.contains("Cannot allocate memory") && !entry.pins_memory();

        if message == "spdk_json_decode_object failed" || message == "Invalid parameters" {
            Self::BadParameters
        } else if is_bdev_missing || message.contains("No such device") {
            Self::MissingBdev
        } else if is_heap_errno || message.contains("out of memory") {
            Self::OutOfMemory
        } else {
            Self::Other
        }
    }
}

/// An entry whose call has failed.
pub struct Failure<'a> {
    pub entry: &'a ConfigEntry,
    cause: Cause,
    message: String,
}

impl<'a> Failure<'a> {
    pub fn new(entry: &'a ConfigEntry, error: &CallError) -> Self {
        let cause = match error {
            CallError::Refused(message) => Cause::of(entry, message),
            CallError::Send(_) | CallError::Receive(_) => Cause::Other,
        };
        Self {
            entry,
            cause,
            message: error.to_string(),
        }
    }

    /// Whether the reason may be that a bdev does not exist. The NVMe-oF target gives no reason for that.
    pub fn may_lack_bdev(&self) -> bool {
        matches!(self.cause, Cause::MissingBdev | Cause::BadParameters)
    }

    /// The reason, with advice where there is any.
    pub fn explain(&self) -> String {
        match self.cause {
            Cause::BadParameters => format!(
                "{BAD_PARAMETERS}. It was given {}; look its parameters up at {METHODS_PAGE}#rpc_{}",
                self.entry.outline_parameters(),
                self.entry.method
            ),
            Cause::OutOfMemory => format!("{}; {MORE_MEMORY}", self.message),
            Cause::MissingBdev | Cause::Other => self.message.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explain(method: &str, message: &str) -> String {
        let entry = ConfigEntry {
            place: "c:1".into(),
            method: method.into(),
            params: None,
        };
        Failure::new(&entry, &CallError::Refused(message.into())).explain()
    }

    #[test]
    fn more_memory_is_advised_only_where_it_helps() {
        let errno = std::io::Error::from_raw_os_error(libc::ENOMEM).to_string();
        let no_buffers = kantele_runtime::OutOfMemory { bytes: 4096 }.to_string();
        assert!(explain("bdev_malloc_create", &errno).ends_with(MORE_MEMORY));
        assert!(explain("s3_add_rdma_device", &no_buffers).ends_with(MORE_MEMORY));
        assert_eq!(explain("s3_add_rdma_device", &errno), errno);
    }
}
