//! A file with a line of JSON for each request. A helper writes it, so that a slow disk holds up no reactor.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use kantele_runtime::Helper;

/// Beyond this, lines are dropped and counted.
const PENDING_BYTES_MAX: usize = 16 << 20;

pub struct AccessLog {
    file: File,
    pending: Mutex<Vec<u8>>,
    helper: Helper,
}

impl AccessLog {
    pub fn open(path: &str) -> io::Result<Arc<Self>> {
        // Opening a pipe that nobody reads would wait.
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

    /// Returns false if the line was dropped.
    pub fn append(self: Arc<Self>, entry: &impl serde::Serialize) -> bool {
        let line = serde_json::to_vec(entry).expect("its keys are strings");
        let mut pending = self.pending.lock().unwrap();
        if pending.len() >= PENDING_BYTES_MAX {
            return false;
        } else if pending.is_empty() {
            let this = self.clone();
            self.helper.detach(move || this.write_pending());
        }
        pending.extend_from_slice(&line);
        pending.push(b'\n');
        true
    }

    /// Returns when what has been appended is in the file.
    pub async fn drain(&self) {
        self.helper.run(|| ()).await;
    }

    fn write_pending(&self) {
        let lines = std::mem::take(&mut *self.pending.lock().unwrap());
        if let Err(error) = (&self.file).write_all(&lines) {
            log::error!("lines of the access log are lost: {error}");
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    }
}
