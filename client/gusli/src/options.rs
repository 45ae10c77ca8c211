//! The settings of an open device.

use std::time::Duration;

/// How a device is used. Start from `Options::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The client's name in the server's list of sessions. Its first 8 bytes count.
    pub name: String,
    /// How long opening the device may take, and each attempt to reconnect.
    pub open_timeout: Duration,
    /// How long requests wait for a server that has gone. Zero fails them at once.
    pub reconnect_timeout: Duration,
    /// How long a wait polls before it sleeps.
    pub spin: Duration,
    /// How many requests may be outstanding. More than 65,536 counts as that.
    pub requests_max: usize,
    /// How many bytes the outstanding requests may have together. A larger request still runs, alone.
    pub bytes_max: u64,
    /// How many segments the outstanding requests may have together. A request with more still runs, alone.
    pub ranges_max: usize,
    /// Whether a submission at one of those limits waits. Otherwise it fails with `Throttled`.
    pub waits_for_room: bool,
    /// Whether to offer a server the extension, and to use io_uring for a local file. Otherwise a server is spoken to in
    /// stock Gusli, and a local file is served by threads.
    pub fast_paths: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: "kantele".into(),
            open_timeout: Duration::from_secs(10),
            reconnect_timeout: Duration::from_secs(60),
            spin: Duration::from_micros(200),
            requests_max: 4096,
            bytes_max: 4 << 30,
            ranges_max: 1 << 20,
            waits_for_room: true,
            fast_paths: true,
        }
    }
}
