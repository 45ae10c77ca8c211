//! A file with a line of JSON for each request. A helper thread writes it, so that a slow disk holds up no reactor.
//!
//! Invariants:
//! - `pending` holds whole lines, and at most one line more than [`PENDING_BYTES_MAX`].
//! - Whenever `pending` is not empty, the helper has a job queued that will write it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kantele_runtime::Helper;

/// While this much waits to be written, further lines are dropped.
const PENDING_BYTES_MAX: usize = 16 << 20;
/// The pause after a failed write, which keeps a full disk from flooding the target's own log.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A line was not logged, because the file is too far behind.
pub struct LineDropped;

pub struct AccessLog {
    file: File,
    pending: Mutex<Vec<u8>>,
    helper: Helper,
}

impl AccessLog {
    pub fn open(path: &str) -> io::Result<Arc<Self>> {
        // Opening a pipe that nobody reads would wait. Writes may wait, since the helper makes them.
        let no_wait = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o640)
            .custom_flags(no_wait)
            .open(path)?;
        rustix::io::ioctl_fionbio(&file, false)?;
        Ok(Arc::new(Self {
            file,
            pending: Mutex::default(),
            helper: Helper::new("access-log")?,
        }))
    }

    /// Queues one line for the file.
    pub fn append(self: &Arc<Self>, entry: &impl serde::Serialize) -> Result<(), LineDropped> {
        let line = serde_json::to_vec(entry).expect("the keys of an entry are strings");
        let mut pending = self.pending.lock().unwrap();
        if pending.len() >= PENDING_BYTES_MAX {
            return Err(LineDropped);
        }
        if pending.is_empty() {
            let log = self.clone();
            self.helper.detach(move || log.write_pending());
        }
        pending.extend_from_slice(&line);
        pending.push(b'\n');
        Ok(())
    }

    /// Waits until every line that has been appended is in the file.
    pub async fn drain(&self) {
        // The helper runs its jobs in order.
        self.helper.run(|| ()).await;
    }

    fn write_pending(&self) {
        let lines = std::mem::take(&mut *self.pending.lock().unwrap());
        debug_assert!(lines.ends_with(b"\n"));
        if let Err(error) = (&self.file).write_all(&lines) {
            log::error!("lines of the access log are lost: {error}");
            std::thread::sleep(PAUSE_AFTER_FAILURE);
        }
    }
}
