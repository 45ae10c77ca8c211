use std::time::Duration;

/// How a device is used. Start from `Options::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Shown in the server's list of sessions. Its first 8 bytes count.
    pub name: String,
    /// For opening the device.
    pub open_timeout: Duration,
    /// How long requests wait for a server that has gone. Zero fails them at once.
    pub reconnect_timeout: Duration,
    /// How long a wait polls before it sleeps.
    pub spin: Duration,
    /// At most 65,536.
    pub requests_max: usize,
    /// A larger request still runs, alone. So does one with more than `ranges_max` ranges.
    pub bytes_max: u64,
    pub ranges_max: usize,
    /// At one of those limits a submission waits, and does not fail.
    pub waits_for_room: bool,
    /// Without it, a server is spoken to in stock Gusli, and a local file is served by threads and not by io_uring.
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
